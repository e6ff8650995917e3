"""The files of a result directory: `run.json`, CSV tables and netCDF."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difftumor.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

FORMAT_VERSION = 1
RECORD = "run.json"
POSTERIOR = "posterior.nc"
# Spreadsheets would run such text as a formula. A leading apostrophe keeps it text.
_FORMULA = re.compile(r"'*(?![+-][\d.]+$)[=+\-@\t\r]")
# CSV readers and HDF5 end a string at NUL. Surrogates, from undecodable file names, have no UTF-8.
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")


def read_record(directory: Path) -> dict[str, Any]:
    """Return the content of `run.json`; an empty dict if `directory` holds no result."""
    try:
        record = json.loads((directory / RECORD).read_bytes())
        return {**record, "files": dict(record["files"])}
    except OSError, ValueError, KeyError, TypeError:
        return {}


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write `run.json`, last: it lists the other files."""
    files = {
        path.relative_to(folder).as_posix(): compute_digest(path) for path in list_files(folder)
    }
    whole = {"format_version": FORMAT_VERSION, **record, "files": files}
    # JSON has no NaN, so a second pass makes it null.
    plain = json.loads(json.dumps(whole, default=_plain), parse_constant=lambda _: None)
    (folder / RECORD).write_text(json.dumps(plain, indent=2) + "\n")


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write CSV in which text stays text when a spreadsheet opens it."""
    safe = table.rename(columns=_as_text)
    for column in safe.select_dtypes(exclude=["number", "bool", "boolean"]):
        safe[column] = safe[column].astype(object).map(_as_text)
    text = safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")
    # Excel reads UTF-8 only after a byte-order mark.
    path.write_text(text, "utf-8" if text.isascii() else "utf-8-sig", newline="")


def write_netcdf(data: xr.Dataset | xr.DataTree, path: Path) -> None:
    """Write netCDF from a memory buffer, because HDF5 crashes the process when a write fails."""
    import xarray as xr

    tree = data if isinstance(data, xr.DataTree) else xr.DataTree(data)
    path.write_bytes(tree.map_over_datasets(_escape_labels).to_netcdf(engine="h5netcdf"))


def escape_unstorable(text: str) -> str:
    """Replace each NUL or surrogate by its Python escape sequence."""
    return _UNSTORABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass(frozen=True)
class StoredResult:
    """A result folder's `run.json`, its tables by name, and its draws if it has any."""

    run: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    posterior: xr.DataTree | None


def load_result(folder: str | os.PathLike[str]) -> StoredResult:
    """Open a result folder of this release or an earlier one."""
    import pandas as pd
    import xarray as xr

    folder = Path(folder)
    try:
        run = json.loads((folder / RECORD).read_bytes())
        version = int(run["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is no result folder: it has no readable {RECORD}.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, from a later release. Upgrade difftumor.")
    tables = {}
    for name, text_columns in run["text_columns"].items():
        converters = dict.fromkeys(map(_as_text, text_columns), _from_text)
        tables[name] = pd.read_csv(folder / f"{name}.csv", converters=converters)
        tables[name] = tables[name].rename(columns=_from_text)
    draws = xr.load_datatree(folder / POSTERIOR) if POSTERIOR in run["files"] else None
    return StoredResult(run, tables, draws)


def list_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if not path.is_dir() or path.is_symlink())


def compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _escape_labels(dataset: xr.Dataset) -> xr.Dataset:
    import numpy as np

    return dataset.assign_coords(
        {
            name: labels.copy(
                data=np.array([escape_unstorable(str(label)) for label in labels.values], str)
            )
            for name, labels in dataset.coords.variables.items()
            if labels.ndim == 1 and labels.dtype.kind in "OU"
        }
    )


def _as_text(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return escape_unstorable(f"'{cell}" if _FORMULA.match(cell) else cell)


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
