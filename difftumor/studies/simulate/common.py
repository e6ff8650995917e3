"""What the configurations and the outcomes of all families of models share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from difftumor.core.batching import call_on_best_device
from difftumor.core.model import Model, Params
from difftumor.core.trees import flatten_by_key
from difftumor.equations.solution import Solution, Status
from difftumor.errors import InputError
from difftumor.io.configs import Config, Keys
from difftumor.io.images import SPACINGS, Image

MAX_REPORTS = 1000
_MAX_GY = 100.0

# One number stands for a list of one.
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Amounts = Annotated[list[NonNegativeFloat], _LISTED, Field(min_length=1, max_length=MAX_REPORTS)]
_Length = Annotated[float, Field(ge=SPACINGS[0], le=SPACINGS[1])]
Lengths = Annotated[list[_Length], _LISTED, Field(min_length=1, max_length=3)]
Shape = Annotated[list[Annotated[int, Field(ge=4)]], _LISTED, Field(min_length=1, max_length=3)]
Refine = Annotated[float, Field(ge=1, le=100)]


class Time(Keys):
    """Report at 0 and `reports` more times up to `end`, or `at` given times."""

    end: PositiveFloat | None = None
    reports: int = Field(20, ge=1, le=MAX_REPORTS)
    at: Amounts | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.end is None) == (self.at is None) or {"at", "reports"} <= self.model_fields_set:
            raise ValueError("give `end`, with `reports` if you like, or else `at`")
        return self

    @property
    def times(self) -> list[float]:
        spaced = np.linspace(0, self.end or 0, self.reports + 1)
        return np.unique(self.at or spaced).tolist()


class Course(Keys):
    """The `dose` on each of `days`: one number for all, or one each."""

    days: Amounts
    dose: Amounts

    @model_validator(mode="after")
    def _validate_pairing(self) -> Self:
        if len(self.dose) not in (1, len(self.days)):
            raise ValueError(f"give one `dose`, or one for each of the {len(self.days)} `days`")
        if len(set(self.days)) < len(self.days):
            raise ValueError("`days` has a day twice; write a second dose of day 3 as 3.25")
        return self

    @property
    def by_day(self) -> dict[float, float]:
        return dict(zip(self.days, np.resize(self.dose, len(self.days)).tolist(), strict=True))


class Fractions(Course):
    @field_validator("dose")
    @classmethod
    def _in_gy(cls, dose: list[float]) -> list[float]:
        if max(dose) > _MAX_GY:
            raise ValueError(f"it should be in Gy, not cGy, and at most {_MAX_GY:g} a fraction")
        return dose


class Setup(Keys):
    model: str
    time: Time
    parameters: dict[str, float] = {}


@dataclass(frozen=True)
class Fields:
    """Images at each time.

    Attributes:
        origin: The place of the first voxel's centre along each axis.
        grid: The image that they lie on, if they are to be saved as NIfTI.
        backdrop: Drawn in grey behind them.
    """

    images: Mapping[str, np.ndarray]
    spacing: Sequence[float]
    length_unit: str = ""
    origin: Sequence[float] = (0.0, 0.0, 0.0)
    grid: Image | None = None
    backdrop: np.ndarray | None = None


@dataclass(frozen=True)
class Simulation:
    """A model's run.

    Attributes:
        series: `time`, any columns that tell curves apart, and the columns in `units`.
        units: Of each quantity in `series`; the first is the main one.
    """

    model: Model
    params: dict[str, Any]
    series: pd.DataFrame
    units: Mapping[str, str]
    time_unit: str
    fields: Fields | None = None
    inputs: Sequence[Image] = field(default_factory=list)
    warnings: Sequence[str] = ()


def run_solver(
    config: Config, solve: Callable[..., Any], model: Model, params: Params, design: Any
) -> Any:
    """Return `solve(model, params, design)`, or raise InputError with the cause of its failure."""
    result = call_on_best_device(solve, model, params, design)
    if isinstance(result, Solution):
        status, result = result.status, result.states
        if status == Status.successful:
            return result
    elif all(np.isfinite(leaf).all() for leaf in flatten_by_key(result)[0].values()):
        return result
    else:
        status = call_on_best_device(type(model).compute_status, model, params, design)
    cause = (status is not None and Status[status]) or Status[Status.nonfinite]
    raise InputError(
        f"{config.name}: {model.name} has no solution at these `parameters`. {cause} Check the "
        "units of rates, times and spacing."
    )


def broadcast_to_axes(config: Config, key: str, values: list[float], axes: int) -> list[float]:
    if len(values) not in (1, axes):
        raise config.refusal(
            key, f"has {len(values)} numbers. Give one, or one for each axis of `shape`."
        )
    return np.resize(values, axes).tolist()
