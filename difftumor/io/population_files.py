"""A population as a versioned JSON file. Every later release must open what this one writes."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic

from difftumor.errors import InputError
from difftumor.io.cells import read_bytes
from difftumor.io.folders import read_record
from difftumor.io.output_directory import get_hidden_sibling

FILE_NAME = "population.json"
FORMAT_VERSION = 2


class Source(pydantic.BaseModel, allow_inf_nan=False, frozen=True):
    """What a population knows of its cohort. It holds no patient's name or course.

    Attributes:
        volume_range: Of the starting volumes.
        horizon: The day of the latest scan.
        fraction_gy: The mean fraction, weighted by dose; 0 without doses.
        unchanged_share: The fraction of readings that repeat the previous one exactly.
        scales: The result of `Cohort.compute_scales`; not in format 1.
        covariates: The covariates that vary in the cohort; not in format 1.
    """

    patients: int
    covariate_means: tuple[float, float]
    covariate_sds: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat]
    volume_range: tuple[float, float]
    horizon: float
    fraction_gy: float
    unchanged_share: float
    scales: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat] = (1.0, 1.0)
    covariates: tuple[Literal["starting_volume", "earlier_growth"], ...] = ()

    @property
    def has_repeats(self) -> bool:
        """Whether readings are modelled as possible copies: without doses, if any repeats."""
        return self.unchanged_share > 0 and not self.fraction_gy


class _Member(pydantic.BaseModel, allow_inf_nan=False):
    law: str
    own_law: bool
    compartments: Literal[1, 2] = 2
    alpha_beta: pydantic.PositiveFloat = 10.0
    # The names of the model's parameters. JSON tools reorder keys, but not lists.
    order: list[str] | None = None
    log_evidence: float


class Member(_Member):
    """One growth law's population: equally weighted draws of its parameters."""

    failures: list[str]
    draws: dict[str, list[float]]


class Format1Member(_Member):
    """One growth law's population: a normal distribution over a standardized vector."""

    parameters: dict[str, tuple[float, float]]  # The center and scale of each.
    vector: list[float]
    covariance: list[list[float]]
    converged: bool
    rounds: int


class _Header(pydantic.BaseModel):
    format: Literal["difftumor population"]
    format_version: int


class PopulationFile[M](_Header):
    source: Source
    members: list[M] = pydantic.Field(min_length=1)


class FileInput(NamedTuple):
    name: str
    digest: str


def write_population_file(record: PopulationFile, path: str | os.PathLike[str]) -> None:
    """Write atomically. An existing file must be a population that belongs to no result."""
    target = Path(path).resolve()
    if target.exists():
        if target.name in read_record(target.parent).get("files", {}):
            raise InputError(
                f"{target} belongs to the result in {target.parent}. Choose another path."
            )
        try:
            _parse(target, read_bytes(target))
        except InputError:
            raise InputError(
                f"{target} is no population file and would be lost. Choose another path."
            ) from None
    temporary_path = get_hidden_sibling(target, f"partial-{secrets.token_hex(8)}")
    try:
        temporary_path.write_text(record.model_dump_json(exclude_unset=True) + "\n", "utf-8")
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def read_population_file(path: str | os.PathLike[str]) -> tuple[PopulationFile, FileInput]:
    """Read a population file, or the one in a result directory."""
    path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
    content = read_bytes(path)
    return _parse(path, content), FileInput(str(path), hashlib.sha256(content).hexdigest())


def build_damage_error(path: object, cause: str) -> InputError:
    """Build the error for a file that is not valid."""
    return InputError(
        f"{path} is no population file, or it is damaged: {cause}. Give the {FILE_NAME} that "
        "`difftumor radiotherapy fit` wrote."
    )


def _parse(path: Path, raw: bytes) -> PopulationFile:
    try:
        content = json.loads(raw)
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON at line {error.lineno}, column {error.colno}"
        raise build_damage_error(path, cause) from error
    except (ValueError, RecursionError) as error:
        raise build_damage_error(path, "it is not JSON text") from error
    if not isinstance(content, dict):
        raise build_damage_error(path, "it has no keys")
    try:
        if (version := _Header.model_validate(content).format_version) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, from a later release. Upgrade difftumor."
            )
        schema = PopulationFile[Format1Member] if version == 1 else PopulationFile[Member]
        return schema.model_validate(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])[1:]
        cause = "is missing" if first["type"] == "missing" else f"is not valid ({first['msg']})"
        raise build_damage_error(path, f"`{key}` {cause}") from error
