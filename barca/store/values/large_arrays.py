"""Store large numpy arrays in a pickle without copying them, and load them as maps of the file.

The file is an ordinary pickle. It starts with a list of where its large arrays lie, as bytes that a plain
reader discards, and each of them is aligned. A map is copy-on-write: its readers share one copy in memory,
and each may still write to its own.
"""

import io
import mmap
import os
import pickle
import struct
from typing import Any, BinaryIO

from barca.store.values import pickles, tables
from barca.store.values.digested_file import DigestedFile

MAPPED = 16 << 20
"""A pickle with this many bytes of large arrays is mapped. Each map keeps a file open."""
_LARGE = 1 << 20
_STAND_IN = 64 << 10
"""From this size on, pickle hands a bytearray itself to `write`, straight after its opcode and length."""
_START = pickle.PROTO + b"\5" + pickle.SHORT_BINBYTES + b"\x0cbarca.arrays" + pickle.POP + pickle.BINBYTES
_LENGTH, _SPAN = struct.Struct("<I"), struct.Struct("<QQ")
_OPCODE = struct.Struct("<cQ")  # of a bytearray, with its length
_ALIGNMENT, _BLOCK = 64, 8 << 20


class ArrayPickle:
    """A pickled value, whose large arrays are still in the memory that the step gave them."""

    def __init__(self, value: object) -> None:
        self._arrays: dict[int, tuple[bytearray, memoryview]] = {}  # by the id of the stand-in
        self._textual: list[memoryview] = []
        self._pieces: list[bytes | memoryview] = []
        self._pending = io.BytesIO()
        pickles.dump(value, self, reduce_array=self._reduce)
        self._pieces.append(self._pending.getvalue())
        self.is_large = sum(len(array) for _, array in self._arrays.values()) >= MAPPED
        if self.is_large:
            self._pieces = _laid_out(self._pieces)

    @property
    def size(self) -> int:
        return sum(map(len, self._pieces))

    def to_bytes(self) -> bytes:
        return b"".join(self._pieces)

    def contains(self, wanted: bytes) -> bool:
        """Return whether these bytes occur anywhere but in an array of numbers wider than a byte."""
        import numpy as np

        if any(wanted in piece for piece in self._pieces if isinstance(piece, bytes)):
            return True
        arrays = (np.frombuffer(each, np.uint8) for each in self._textual)
        return any(tables.is_in_memory(wanted, each.ctypes.data, each.size) for each in arrays)

    def save(self, path: str) -> str:
        """Write the file and return its digest."""
        with DigestedFile(path) as file:
            for piece in self._pieces:
                file.writelines(memoryview(piece)[n : n + _BLOCK] for n in range(0, len(piece), _BLOCK))
        return file.digest

    def write(self, data: Any) -> None:
        """Take the pickler's next bytes."""
        if id(data) not in self._arrays:
            self._pending.write(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
            return
        array, before = self._arrays[id(data)][1], self._pending.getvalue()
        assert before.endswith(_OPCODE.pack(pickle.BYTEARRAY8, _STAND_IN))
        self._pieces += before[: -_OPCODE.size] + _OPCODE.pack(pickle.BYTEARRAY8, len(array)), array
        self._pending = io.BytesIO()

    def _reduce(self, array: Any) -> Any:
        # numpy has no buffer to give for objects or dates.
        if array.nbytes < _LARGE or array.dtype.hasobject or array.dtype.kind in "mM":
            return pickles.reduce_array(array)
        if not array.flags.forc and array.dtype.isnative and _has_gaps(array):
            array = array.copy(order="C" if array.flags.writeable else "K")  # as `reduce_array` gives it back
        reduced = array.__reduce_ex__(pickles.PROTOCOL) if array.flags.forc else pickles.reduce_array(array)
        make, (buffer, *layout) = reduced[:2]
        if not isinstance(buffer, pickle.PickleBuffer):
            return reduced
        stand_in, data = bytearray(_STAND_IN), buffer.raw()
        self._arrays[id(stand_in)] = stand_in, data
        if array.itemsize == 1 or array.dtype.kind not in "iufc":
            self._textual.append(data)
        return make, (stand_in, *layout)


def _has_gaps(array: Any) -> bool:
    """Return whether an array is a slice, and not a contiguous one with its axes in another order."""
    return not array.transpose(sorted(range(array.ndim), key=array.strides.__getitem__)).flags.f_contiguous


def _laid_out(pieces: list[bytes | memoryview]) -> list[bytes | memoryview]:
    """Align the arrays, which are every second piece, and put the list of their places first."""
    size = len(pieces) // 2 * _SPAN.size
    position, spans, laid_out = len(_START) + _LENGTH.size + size + 1, [], list(pieces)
    for number in range(1, len(pieces), 2):
        before, array = bytes(pieces[number - 1]), pieces[number]
        gap = -(position + len(before) + 3) % _ALIGNMENT
        padding = pickle.SHORT_BINBYTES + bytes([gap]) + bytes(gap) + pickle.POP
        laid_out[number - 1] = before = before[: -_OPCODE.size] + padding + before[-_OPCODE.size :]
        spans.append(_SPAN.pack(position + len(before), len(array)))
        position += len(before) + len(array)
    return [b"".join([_START, _LENGTH.pack(size), *spans, pickle.POP]), *laid_out]


def map_file(file: BinaryIO) -> mmap.mmap | None:
    """Return a copy-on-write map of a pickle that has large arrays, or None for any other file."""
    if os.pread(file.fileno(), len(_START), 0) != _START:
        return None
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def loads(mapped: mmap.mmap) -> Any:
    """Return the value in a map from `map_file`. Its large arrays keep the map for as long as they live."""
    view, first = memoryview(mapped), len(_START) + _LENGTH.size
    (size,) = _LENGTH.unpack_from(view, len(_START))
    pieces: list[bytes | memoryview] = []
    arrays, end = [], 0
    for start, length in _SPAN.iter_unpack(view[first : first + size]):
        pieces += view[end : start - _OPCODE.size], pickle.NEXT_BUFFER
        arrays.append(view[start : (end := start + length)])
    return pickle.loads(b"".join([*pieces, view[end:]]), buffers=arrays)
