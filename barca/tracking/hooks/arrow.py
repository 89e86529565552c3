"""pyarrow's ways to a file.

Parquet and datasets go through a `FileSystem`, so the spies sit on its methods and on what hands one to
C++. The other formats open their paths themselves. pyarrow expands no globs.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

from barca.tracking.hooks import report
from barca.tracking.hooks.patching import Hook, Spy, argument


def _local(filesystem: Any, path: object) -> Iterator[str]:
    """Where paths of this filesystem are on disk. One written in Python is seen through `open`."""
    prefix = ""
    while getattr(filesystem, "type_name", None) == "subtree":
        prefix, filesystem = filesystem.base_path + prefix, filesystem.base_fs
    if isinstance(filesystem, str):
        # A URI stands for the subtree that it names.
        yield from (
            os.path.join(base, name) for base in _local(None, filesystem) for name in _local(None, path)
        )
    elif filesystem is None or _is_local(filesystem):
        yield from (prefix + name for name in report.local_paths(path))


def _is_local(filesystem: Any) -> bool:
    # pyarrow swaps fsspec's local filesystem for its own.
    return getattr(filesystem, "type_name", None) == "local" or type(filesystem).__name__ == "LocalFileSystem"


def _method(action: Callable[[str], object]) -> Spy:
    def spy(filesystem: object, path: object, *_: object, **__: object) -> None:
        for name in _local(filesystem, path):
            action(name)

    return spy


def _info(filesystem: object, paths_or_selector: Any) -> None:
    if not hasattr(paths_or_selector, "base_dir"):
        report.paths("probed", list(_local(filesystem, paths_or_selector)))
        return
    for top in _local(filesystem, paths_or_selector.base_dir):
        below = [name for name, _, _ in os.walk(top)] if paths_or_selector.recursive else []
        report.paths("listed", below or top)


def _copy(filesystem: object, src: object, dest: object) -> None:
    report.source(list(_local(filesystem, src)))
    report.target(list(_local(filesystem, dest)))


def _move(filesystem: object, src: object, dest: object) -> None:
    _copy(filesystem, src, [src, dest])


def _copy_files(
    source: object,
    destination: object,
    source_filesystem: object = None,
    destination_filesystem: object = None,
    **_: object,
) -> None:
    report.source(list(_local(source_filesystem, source)))
    report.target(list(_local(destination_filesystem, destination)))


def _discover(filesystem: object, paths_or_selector: Any, *_: object, **__: object) -> None:
    found = getattr(paths_or_selector, "base_dir", paths_or_selector)
    if isinstance(found, list):
        found = [getattr(item, "path", item) for item in found]
    report.source(list(_local(filesystem, found)))


def _summary(metadata_path: object, filesystem: object, *_: object, **__: object) -> None:
    # A `_metadata` file names the data files below its own directory.
    report.source([os.path.dirname(name) or "." for name in _local(filesystem, metadata_path)])


def _fragment(format: object, file: object, filesystem: object = None, *_: object, **__: object) -> None:
    report.source(list(_local(filesystem, file)))


def _from_paths(
    cls: object,
    paths: object,
    schema: object = None,
    format: object = None,
    filesystem: object = None,
    *_: object,
    **__: object,
) -> None:
    report.source(list(_local(filesystem, paths)))


def _write_dataset(data: object, base_dir: object, *, filesystem: object = None, **_: object) -> None:
    report.paths("partitioned", list(_local(filesystem, base_dir)))


def _open(path: object, mode: str = "r", *_: object, **__: object) -> None:
    report.by_mode(path, mode)


def _map(path: object, mode: str = "r") -> None:
    # Mapping for writing does not truncate.
    report.by_mode(path, "r+" if "w" in mode else mode)


_READS = argument(report.source, 0, "source", "input_file", "stream")
_INIT_READS = argument(report.source, 1, "source", "path_or_paths")

HOOKS = [
    Hook("pyarrow", "OSFile", _open),
    Hook("pyarrow", "memory_map", _map),
    Hook("pyarrow", "input_stream CompressedInputStream", _READS),
    Hook(
        "pyarrow",
        "output_stream create_memory_map CompressedOutputStream",
        argument(report.target, 0, "source", "path", "stream"),
    ),
    Hook("pyarrow.ipc", "RecordBatchFileReader.__init__ RecordBatchStreamReader.__init__", _INIT_READS),
    Hook(
        "pyarrow.ipc",
        "RecordBatchFileWriter.__init__ RecordBatchStreamWriter.__init__",
        argument(report.target, 1, "sink"),
    ),
    Hook("pyarrow.csv", "read_csv open_csv", _READS),
    Hook("pyarrow.csv", "write_csv", argument(report.target, 1, "output_file")),
    Hook("pyarrow.csv", "CSVWriter", argument(report.target, 0, "sink")),
    Hook("pyarrow.json", "read_json open_json?", _READS),
    Hook("pyarrow.feather", "read_table read_feather", _READS),
    Hook("pyarrow.feather", "FeatherDataset.__init__", _INIT_READS),
    Hook("pyarrow.feather", "write_feather", argument(report.target, 1, "dest")),
    Hook("pyarrow.orc", "ORCFile.__init__", _INIT_READS),
    Hook("pyarrow.orc", "ORCWriter.__init__", argument(report.target, 1, "where")),
    Hook("pyarrow.parquet", "ParquetReader.open", _INIT_READS),
    Hook("pyarrow.dataset", "FileSystemDatasetFactory", _discover),
    Hook("pyarrow.dataset", "ParquetDatasetFactory", _summary),
    Hook("pyarrow.dataset", "FileSystemDataset.from_paths", _from_paths),
    Hook(
        "pyarrow.dataset",
        "FileFormat.inspect FileFormat.make_fragment ParquetFileFormat.make_fragment",
        _fragment,
    ),
    Hook("pyarrow.dataset", "write_dataset", _write_dataset),
    Hook("pyarrow.fs", "FileSystem.open_input_file FileSystem.open_input_stream", _method(report.source)),
    Hook(
        "pyarrow.fs",
        """FileSystem.open_output_stream FileSystem.delete_file FileSystem.delete_dir
        FileSystem.delete_dir_contents""",
        _method(report.target),
    ),
    Hook("pyarrow.fs", "FileSystem.open_append_stream", _method(lambda name: report.tell("appended", name))),
    Hook("pyarrow.fs", "FileSystem.create_dir", _method(lambda name: report.tell("made_folder", name))),
    Hook("pyarrow.fs", "FileSystem.get_file_info", _info),
    Hook("pyarrow.fs", "FileSystem.copy_file", _copy),
    Hook("pyarrow.fs", "FileSystem.move", _move),
    Hook("pyarrow.fs", "copy_files", _copy_files),
]
