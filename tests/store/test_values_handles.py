"""A value that is only a handle on a file is stored with its numbers."""

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import xarray as xr

from barca.store import values


def lazy_xarray(path, number):
    xr.Dataset({"x": ("t", [number])}).to_netcdf(f"{path}.new", engine="scipy")
    path.with_suffix(".new").replace(path)
    return xr.open_dataset(path, engine="scipy")


def arrow_dataset(path, number):
    pa.parquet.write_table(pa.table({"x": [number]}), path)
    return pa.dataset.dataset(path)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lazy_xarray, lambda value: value["x"].item()),
        (lambda *given: [lazy_xarray(*given)["x"]], lambda value: value[0].item()),
        (arrow_dataset, lambda value: value.to_table()["x"][0].as_py()),
    ],
)
def test_it_keeps_its_numbers_and_is_compared_by_them(tmp_path, make, read):
    packed, digest = (
        values.pack(make(tmp_path / "data", 1), None),
        values.canonical(make(tmp_path / "data", 1)),
    )
    assert values.canonical(make(tmp_path / "data", 2)) != digest
    (tmp_path / "data").unlink()
    assert read(packed.unpack(None)) == 1


def test_a_handle_that_cannot_be_loaded_is_refused(tmp_path):
    with pytest.raises(values.ValueFault, match="only a handle on files"):
        values.pack(xr.backends.CachingFileManager(open, tmp_path / "data"), None)
