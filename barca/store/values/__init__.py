"""How a step's return value is stored and given back.

A value is never altered, and is the same however it arrives: from memory, from the object store
or from its file. Importing this package imports no table library; each is loaded on first need.
"""

from barca.store.values.digests import canonical, versions
from barca.store.values.display import jsonable, printable, sample
from barca.store.values.fanin import combine
from barca.store.values.fanout import split
from barca.store.values.fault import Unwritable, ValueFault
from barca.store.values.libraries import drained, execute, is_query, library_of, reader_of
from barca.store.values.packing import EXTENSIONS, Packed, decode, load, pack, warm
from barca.store.values.shapes import shape_of_json

__all__ = [
    "EXTENSIONS",
    "Packed",
    "Unwritable",
    "ValueFault",
    "canonical",
    "combine",
    "decode",
    "drained",
    "execute",
    "is_query",
    "jsonable",
    "library_of",
    "load",
    "pack",
    "printable",
    "reader_of",
    "sample",
    "shape_of_json",
    "split",
    "versions",
    "warm",
]
