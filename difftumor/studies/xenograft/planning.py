"""For the next study: the dose that gives half the effect, and the mice that an arm needs."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from difftumor.errors import InputError
from difftumor.statistics.dose_response import MIN_DOSE_COUNT, DoseResponse, fit_dose_response
from difftumor.statistics.power import find_group_size
from difftumor.studies.xenograft.arms import Stratum, find_dose_series
from difftumor.studies.xenograft.claims import ALPHA, NET_GROWTH
from difftumor.studies.xenograft.comparisons import Comparisons
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.features import ArmFit

DEFAULT_EFFECTS = (25.0, 50.0, 75.0)
POWERS = (0.8, 0.9)
POWER_COLUMNS = [
    *("stratum", "endpoint", "reduction_percent", "power", "mice_per_arm", "mice_per_arm_upper"),
    *("mice_per_arm_adjusted", "alpha_adjusted", "sd", "degrees_of_freedom"),
]


class DoseSeries(NamedTuple):
    """Each mouse's dose and slope of ln volume; and their curve, if a dose has a claimed effect."""

    name: str
    doses: np.ndarray
    slopes: np.ndarray
    curve: DoseResponse | None

    @property
    def ed50(self) -> float:
        """NaN unless the curve has one within the tested doses."""
        is_inside = (
            self.curve is not None and self.curve.lower > 0 and self.curve.ed50 <= self.doses.max()
        )
        return self.curve.ed50 if self.curve is not None and is_inside else np.nan


def fit_dose_series(
    data: Experiment, strata: Sequence[Stratum], comparisons: Comparisons, level: float
) -> list[DoseSeries]:
    """Find the arms that are doses of one treatment, and fit their mice's slopes."""
    tests = comparisons.tests.query("different and kind != 'synergy'")
    results = []
    for stratum in strata:
        for name, arms in find_dose_series(stratum, data.frame).items():
            samples = [mice["slope"].dropna() for mice in comparisons.get_mice(*arms)]
            doses = np.repeat(list(arms.values()), list(map(len, samples)))
            if len(np.unique(doses)) < 2:
                continue
            slopes, curve = np.concatenate(samples), None
            has_effect = (tests["arm"].isin(arms) & tests["versus"].isin(arms)).any()
            if has_effect and len(np.unique(doses)) >= MIN_DOSE_COUNT:
                curve = fit_dose_response(doses, slopes, level)
            results.append(DoseSeries(name, doses, slopes, curve))
    return results


def build_dose_table(series: Sequence[DoseSeries]) -> pd.DataFrame:
    """One row per series. A bound is empty where the data set none."""
    rows = [
        {"series": item.name, "doses": len(np.unique(item.doses)), "mice": len(item.doses)}
        | (item.curve._asdict() if item.curve else {})
        | {"ed50": item.ed50}
        for item in series
    ]
    columns = [
        "series",
        "doses",
        "mice",
        "ed50",
        "lower",
        "upper",
        "hill",
        "baseline",
        "max_effect",
    ]
    table = pd.DataFrame(rows, columns=columns)
    return table.replace({"lower": 0, "upper": np.inf}, np.nan)


def validate_effects(effects: Sequence[float]) -> None:
    if not len(effects) or not all(0 < effect < 100 for effect in effects):
        raise InputError(
            f"--effect takes reductions between 0 and 100 percent; got {list(effects)}."
        )


def build_power_table(
    strata: Sequence[Stratum],
    comparisons: Comparisons,
    fits: Mapping[str, ArmFit],
    effects: Sequence[float],
    level: float,
) -> pd.DataFrame:
    """The mice per arm that detect each of the `effects`, from the pooled SD between mice.

    The SD is that of the arms without regression, or of all arms if each has some.
    """
    rows = []
    for stratum in strata:
        arms = [a for a in stratum.arms if a in fits and "regression_rate" not in fits[a].features]
        mice = [comparisons.get_mice(arm)[0] for arm in arms or stratum.arms]
        slopes = [x["slope"].dropna() for x in mice]
        samples = {
            NET_GROWTH: [np.log(x) for x in slopes if (x > 0).all()],
            "t_over_c": [x["log_fold"].dropna() for x in mice],
        }
        tests = comparisons.tests[comparisons.tests["arm"].isin(stratum.arms)]
        for endpoint, groups in samples.items():
            degrees_of_freedom = sum(max(len(x) - 1, 0) for x in groups)
            squares = sum(((x - x.mean()) ** 2).sum() for x in groups)
            if not (degrees_of_freedom and squares):
                continue
            sd = np.sqrt(squares / degrees_of_freedom)
            upper_sd = np.sqrt(squares / stats.chi2.ppf((1 - level) / 2, degrees_of_freedom))
            alpha = tests["alpha"][tests["test"] == endpoint].max()
            for effect, power in itertools.product(effects, POWERS):
                difference = np.log1p(-effect / 100)
                sizes = [
                    find_group_size(difference / scale, threshold, power) if threshold > 0 else None
                    for scale, threshold in ((sd, ALPHA), (upper_sd, ALPHA), (sd, alpha))
                ]
                rows.append(
                    (stratum.name, endpoint, effect, power, *sizes, alpha, sd, degrees_of_freedom)
                )
    table = pd.DataFrame(rows, columns=POWER_COLUMNS)
    table = table.astype(dict.fromkeys(POWER_COLUMNS[4:7], "Int64"))
    return table if len(strata) > 1 else table.drop(columns="stratum")
