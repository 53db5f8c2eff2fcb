"""Files that appear whole or not at all."""

import io
import os
import uuid
from pathlib import Path
from typing import Any

import xarray as xr
from xarray.backends import H5NetCDFStore


def write(path: Path, data: Any, replace: bool = True) -> None:
    """Write bytes atomically. Unless ``replace``, a file that exists, or that another process writes first, stays."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if replace or not _link(temporary, path):
            temporary.replace(path)
    except OSError as error:
        cause = f"cannot write {path}: {error.strerror}. What was finished is kept; mend this and run again to resume"
        raise OSError(error.errno, cause) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def _link(source: Path, path: Path) -> bool:
    """Whether ``path`` now exists. Some file systems have no hard links."""
    try:
        os.link(source, path)
    except OSError:
        return path.exists()
    return True


def write_dataset(path: Path, dataset: xr.Dataset, replace: bool = True) -> None:
    # HDF5 cannot recover from a full disk, so it writes to memory. With a Dask client about, to_netcdf would
    # ask its scheduler for a lock.
    buffer = io.BytesIO()
    with H5NetCDFStore.open(buffer, mode="w", lock=False) as store:
        dataset.dump_to_store(store, encoding={name: {"_FillValue": None} for name in dataset.variables})
    write(path, buffer.getvalue(), replace)


def read_dataset(path: Path) -> xr.Dataset:
    try:
        return xr.load_dataset(io.BytesIO(path.read_bytes()), engine="h5netcdf").drop_encoding()
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
