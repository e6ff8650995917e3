"""Which visits calibrate, validate and score the prediction, and each stage's Scenario."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from difftumor.core.noise import Normal
from difftumor.errors import InputError
from difftumor.io.visits import Visits
from difftumor.methods.opal import Data
from difftumor.models.glioma import Scenario

MAX_SPAN = 3650  # days
type Days = Sequence[float]


class Split(NamedTuple):
    """The days of each stage. The first of `calibrate` is only a start."""

    calibrate: tuple[float, ...]
    validate: tuple[float, ...]
    predict: tuple[float, ...]

    def __str__(self) -> str:
        return " ".join(f"--{name} {listed(days, ',')}" for name, days in self._asdict().items())


class Stage(NamedTuple):
    """A run from the image of `start` to `days`; `observed` is NaN on a day without an image."""

    name: str
    start: float
    days: tuple[float, ...]
    scenario: Scenario
    observed: np.ndarray

    def data(self, noise: float) -> Data:
        return Data(self.scenario, self.observed, Normal(sd=noise * self.observed))


def listed(days: Days, separator: str = ", ") -> str:
    return separator.join(f"{day:g}" for day in days)


def split_visits(
    visits: Visits, calibrate: Days | None, validate: Days | None, predict: Days | None
) -> Split:
    """Complete the split: the last visit is predicted, and a third of the others validate."""
    calibrate = _on_visits(visits, calibrate, "calibrate")
    validate = _on_visits(visits, validate, "validate")
    predict = _on_visits(visits, predict, None)
    if predict is None:
        used = max([*(calibrate or ()), *(validate or ())], default=-np.inf)
        predict = tuple(day for day in visits.days[-1:] if day > used)
    free = [day for day in visits.days if day < min(predict, default=np.inf)]
    if validate is None and calibrate is None:
        validate = tuple(free[-max(1, round(len(free) / 3)) :])
    if calibrate is None:
        calibrate = tuple(day for day in free if day < min(validate or free, default=0))
    if validate is None:
        validate = tuple(day for day in free if day > max(calibrate, default=0))

    split = Split(calibrate, validate, predict)
    if len(calibrate) < 2 or not validate or not predict:
        raise InputError(
            f"{visits.name}: too few visits. OPAL needs two to calibrate, a later one to validate, "
            f"and a day after that to predict, but days {listed(visits.days)} leave "
            f"{len(calibrate)}, {len(validate)} and {len(predict)}. Add visits, choose them with "
            "--calibrate and --validate, or give --predict a day still to come."
        )
    days = [*calibrate, *validate, *predict]
    if not np.all(np.diff(days) > 0):
        raise InputError(f"The stages must follow one another, with no day twice; not {split}.")
    if not days[-1] - days[0] <= MAX_SPAN:
        raise InputError(f"{split} spans more than the limit of {MAX_SPAN} days. Check the days.")
    for day in (*calibrate, *validate):
        if not visits.size(day):
            raise InputError(
                f"{visits.images[visits.days.index(day)].name} has no tumor voxel (above 0). "
                f"Check that image, or leave day {day:g} out."
            )
    return split


def _on_visits(visits: Visits, days: Days | None, option: str | None) -> tuple[float, ...] | None:
    """Each day as the visits have it; with an `option`, a day that is no visit is refused."""
    if days is None:
        return None
    found = []
    for day in sorted(np.atleast_1d(np.asarray(days, float)).tolist()):
        nearest = min(visits.days, key=lambda visit: abs(visit - day))
        is_visit = abs(nearest - day) < 1e-3
        if option and not is_visit:
            raise InputError(
                f"--{option}: {visits.name} has no visit on day {day:g}. "
                f"Its days are {listed(visits.days)}."
            )
        found.append(nearest if is_visit else day)
    return tuple(found)


def make_stages(visits: Visits, split: Split, mechanics: bool) -> tuple[Stage, ...]:
    """Screening, calibration, validation and prediction. No domain holds a later visit's tumor."""
    first, calibrated, validated = split.calibrate[0], split.calibrate[-1], split.validate[-1]
    plans = {
        "screening": (first, split.predict[-1:], calibrated),
        "calibration": (first, split.calibrate[1:], calibrated),
        "validation": (calibrated, split.validate, calibrated),
        "prediction": (validated, split.predict, validated),
    }
    stages, bodies = [], {}
    for name, (start, days, seen_until) in plans.items():
        domain = visits.domain(seen_until)
        key = domain.tobytes()
        scenario = Scenario(
            domain,
            visits.tumor(start).astype(float),
            visits.brain.spacing,
            [day - start for day in days],
            mechanics=mechanics and key not in bodies,
        )
        # Stages on one domain share its factorised elasticity.
        scenario = scenario.with_elasticity(bodies.setdefault(key, scenario.elasticity))
        observed = [visits.size(day) if day in visits.days else np.nan for day in days]
        stages.append(Stage(name, start, days, scenario, np.array(observed)))
    return tuple(stages)
