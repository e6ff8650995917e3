"""Compare schedules for a patient, and share out the dose that normal tissue allows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.errors import InputError
from difftumor.io.courses import Cohort, pad_fractions, read_cohort
from difftumor.io.doses import MAX_GY, Fractions, read_schedules
from difftumor.io.tables import TableSource
from difftumor.io.volumes import Duplicates, natural_key
from difftumor.methods.allocation import allocate_rows
from difftumor.models import schedules as outcomes
from difftumor.models.radiotherapy import Course
from difftumor.models.radiotherapy import biologically_effective_dose as bed
from difftumor.studies.radiotherapy import plan_page
from difftumor.studies.radiotherapy.forecast import obtain_population
from difftumor.studies.radiotherapy.population import (
    Laws,
    Population,
    diagnose_cases,
    fit_cases,
    name_tumors,
    sample_parameters,
    sample_volumes,
)
from difftumor.studies.radiotherapy.storage import PopulationSource
from difftumor.studies.result import Result, study

CURRENT, OPTIMISED = "current", "optimised"
_OTHER_ALPHA_BETAS = (3.0, 10.0, 20.0)
_DRAWS_TO_OPTIMISE = 32
_OUTCOMES = (
    *("predicted", "lower", "upper", "change", "change_lower", "change_upper"),
    *("log10_living", "log10_living_lower", "log10_living_upper"),
)


class _Options(NamedTuple):
    """A patient's whole courses, shaped (schedule, fraction): the current one first.

    The last is to be optimised. `max_beds` is the most BED that each of its fractions may have:
    0 for those that stay as they are. `budget` is the most for all of those that may change.
    """

    fraction_days: Any
    doses: Any
    max_beds: Any
    budget: Any
    day: Any


@study("radiotherapy")
def run_radiotherapy_plan(
    volumes: TableSource,
    doses: TableSource | None,
    schedules: TableSource,
    *,
    population: PopulationSource | None = None,
    patients: Sequence[str] | None = None,
    from_day: float | None = None,
    day: float | None = None,
    bed_cap: float | None = None,
    max_gy: float = 3.0,
    normal_alpha_beta: float = 3.0,
    gy: float | None = None,
    laws: Laws = None,
    compartments: int = 2,
    alpha_beta: float = 10.0,
    columns: Mapping[str, str] | None = None,
    duplicates: Duplicates = "refuse",
    sheet: str | None = None,
    where: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[Population]:
    """Compare schedules with the current one. Other arguments are as for the forecast.

    Args:
        schedules: A table of schedule, time and dose; days count from the first fraction.
        from_day: Fractions before it stay, and a schedule replaces the rest. By default it is the
            earliest day in `schedules`.
        day: When to compare; by default a day after the longest schedule, or the last scan.
        bed_cap: On the biologically effective dose to normal tissue of the whole optimised
            course, in Gy; by default that of the course whose days it keeps.
        max_gy: The largest optimised fraction, unless that course has a larger one.
        normal_alpha_beta: α/β of normal tissue, which is taken to get the full dose.
    """
    check_level(level)
    _check_settings(doses, from_day, day, bed_cap, max_gy, normal_alpha_beta)
    cohort = read_cohort(
        volumes, doses, gy=gy, columns=columns, duplicates=duplicates, sheet=sheet, where=where
    )
    offered = read_schedules(schedules, gy=gy, columns=columns)
    from_day = float(offered.frame["day"].min()) if from_day is None else from_day
    cases, remaining = cohort.select_patients(patients), _list_remaining(offered, from_day)
    options = _build_options(cases, remaining, from_day, day, bed_cap, max_gy, normal_alpha_beta)
    fitted, inputs = obtain_population(cohort, population, laws, compartments, alpha_beta, seed)
    cautions = [plan_page.WARNING, *cohort.notes, *fitted.check_cohort(cases, options.day.max())]

    progress.status("Comparing schedules")
    cases = cases.append_days(list(options.day[:, None]))
    fits = fit_cases([fitted] * len(cases), cases, fitted.best, seed)
    ratios = list(dict.fromkeys([fitted.models[fitted.best].alpha_beta, *_OTHER_ALPHA_BETAS]))
    names, plans, fractions = [CURRENT, *remaining, OPTIMISED], [], []
    for ratio in map(float, ratios):
        given = options.doses.copy()
        given[:, -1] = _optimise_doses(fitted, fits, options, ratio, normal_alpha_beta)
        for row, (fit, days) in enumerate(zip(fits, options.fraction_days, strict=True)):
            numbers = _compare_schedules(fitted, fit, days, given[row], ratio, level, seed + row)
            numbers[:, :6] *= cases.volumes[row, 0]
            columns_by_name = {
                **{"patient": cases.names[row], "schedule": names, "day": options.day[row]},
                **dict(zip(_OUTCOMES, numbers.T, strict=True)),
                "fractions": np.sum(given[row] > 1e-6, axis=1),
                "total_dose": given[row].sum(1).round(6),
                "normal_tissue_bed": bed(given[row], normal_alpha_beta).sum(1).round(6),
            }
            plans.append(pd.DataFrame(columns_by_name | {"alpha_beta": ratio}, [row] * len(names)))
            best = {"alpha_beta": ratio, "day": days[-1], "dose": given[row, -1].round(6)}
            table = pd.DataFrame({"patient": cases.names[row], **best}, [row] * len(days[-1]))
            fractions.append(table[options.doses[row, -1] > 0])
    by_ratio, optimised = (
        pd.concat(x).sort_index(kind="stable", ignore_index=True) for x in (plans, fractions)
    )
    at_fitted = by_ratio[by_ratio["alpha_beta"] == ratios[0]].reset_index(drop=True)
    tables = {"plans": at_fitted, "alpha_beta": by_ratio, "optimised": optimised}

    cautions += offered.notes
    cautions += name_tumors(
        f"The schedules start on day {from_day:g}, so they show what would have happened instead. "
        "To keep given fractions, use --from-day. They start before the last scan of",
        cases.names[cases.last_days > from_day],
    )
    if early_count := int((offered.frame["day"] < from_day).sum()):
        cautions.append(f"{early_count} scheduled fractions before day {from_day:g} are not used.")
    diagnostics, failures = diagnose_cases(cases, [fits])
    return Result(
        answer=plan_page.describe_plans(tables, cases, level),
        tables=tables,
        page=lambda: plan_page.build_page(tables, cases, fitted, normal_alpha_beta, level),
        details=fitted,
        inputs=[*inputs, offered.table],
        failures=fitted.failures + failures,
        cautions=cautions,
        diagnostics=diagnostics,
        settings={"from_day": from_day},
    )


def _check_settings(
    doses: object, from_day: Any, day: Any, bed_cap: Any, max_gy: float, normal_alpha_beta: float
) -> None:
    if doses is None:
        raise InputError("A plan starts from the patient's own fractions. Give them with --doses.")
    limits = {
        "day": day,
        "bed-cap": bed_cap,
        "max-gy": max_gy,
        "normal-alpha-beta": normal_alpha_beta,
    }
    for option, value in limits.items():
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"--{option} must be a positive number, not {value:g}.")
    if from_day is not None and not 0 <= from_day < np.inf:
        raise InputError(f"--from-day counts from the first fraction: 0 or more, not {from_day:g}.")
    if max_gy > MAX_GY:
        raise InputError(f"--max-gy {max_gy:g} looks like cGy. Give it in Gy.")


def _list_remaining(offered: Fractions, from_day: float) -> dict[str, np.ndarray]:
    """Each schedule's days and doses from `from_day` on."""
    frame = offered.frame
    taken = offered.table.text("schedule").str.lower().isin([CURRENT, OPTIMISED])
    offered.table.check(taken, "schedule", "names a schedule that is added by itself. Rename it.")
    if from_day > frame["day"].max():
        raise InputError(f"Every schedule ends before day {from_day:g}. Lower --from-day.")
    later = frame[frame["day"] >= from_day]
    names = sorted(frame["owner"].unique(), key=natural_key)
    return {n: later.loc[later["owner"] == n, ["day", "dose"]].to_numpy().T for n in names}


def _build_options(
    cohort: Cohort,
    remaining: dict[str, np.ndarray],
    from_day: float,
    day: float | None,
    bed_cap: float | None,
    max_gy: float,
    normal: float,
) -> _Options:
    courses = []
    for days, doses in zip(cohort.fraction_days, cohort.doses, strict=True):
        current = np.array([days, doses])[:, doses > 0]
        kept = current[:, current[0] < from_day]
        whole = [current, *(np.hstack([kept, rest]) for rest in remaining.values())]
        # The optimised course keeps the days of the first that has fractions still to come.
        courses += [*whole, next(one for one in whole if one.shape[1] > kept.shape[1])]
    courses = [one if one.size else np.zeros((2, 1)) for one in courses]
    padded = pad_fractions([one[0] for one in courses], [one[1] for one in courses])
    days, doses = (part.reshape(len(cohort), len(remaining) + 2, -1) for part in padded)

    free, beds = (days[:, -1] >= from_day) & (doses[:, -1] > 0), bed(doses[:, -1], normal)
    largest = np.maximum(max_gy, np.max(doses[:, -1] * free, axis=1, keepdims=True))
    spent = np.sum(beds * ~free, axis=1)
    budget = (beds.sum(1) if bed_cap is None else bed_cap) - spent
    if (budget <= 0).any():
        raise InputError(
            f"Patient {cohort.names[budget.argmin()]!r} has a BED of {spent[budget.argmin()]:.4g} "
            f"Gy before day {from_day:g}, which leaves nothing under the cap. Raise --bed-cap."
        )
    when = np.maximum(np.floor(days.max((1, 2))) + 1, cohort.last_days)
    if day is not None:
        if day < when.max():
            raise InputError(
                f"--day {day:g} comes before a scan or a fraction. Compare on day {when.max():g} "
                "or later."
            )
        when = np.full(len(cohort), float(day))
    return _Options(days, doses, free * bed(largest, normal), budget, when)


def _optimise_doses(
    population: Population, fits: list[Fit], options: _Options, alpha_beta: float, normal: float
) -> np.ndarray:
    """Return each patient's doses that minimise the mean log living volume."""
    draws = [sample_parameters(fit, _DRAWS_TO_OPTIMISE) for fit in fits]
    draws = {name: np.array([row[name] for row in draws]) for name in draws[0]}
    doses, is_free, ones = options.doses[:, -1], options.max_beds > 0, np.ones(len(fits))
    start_days = np.array([fit.problem.design.course.start_day for fit in fits])
    course = Course(options.day[:, None], options.fraction_days[:, -1], doses, ones, start_days)
    settings = (x * ones for x in (alpha_beta, population.source.fraction_gy, normal))
    plans = outcomes.DosePlan(course, is_free, draws, *settings)
    # Equal fractions can be a saddle point, which a slight tilt avoids.
    initial = is_free * bed(doses, normal) * np.linspace(1.001, 1, doses.shape[1])
    limits, model = (options.max_beds, options.budget), population.models[population.best]
    beds = allocate_rows(outcomes.compute_plan_cost, initial, *limits, plans, model)
    return np.where(is_free, outcomes.compute_doses(beds, normal), doses)


def _compare_schedules(
    population: Population,
    fit: Fit,
    days: np.ndarray,
    doses: np.ndarray,
    alpha_beta: float,
    level: float,
    seed: int,
) -> np.ndarray:
    """Return the `_OUTCOMES` of each of a patient's schedules, all on the same draws."""
    model, design = fit.problem.model, fit.problem.design
    curve, reference_dose = population.models[population.best], population.source.fraction_gy
    totals, living, column = [], [], np.isfinite(np.asarray(fit.problem.observed)).sum()
    for row in zip(
        days, outcomes.convert_doses(doses, alpha_beta, curve, reference_dose), strict=True
    ):
        course = design.course._replace(fraction_days=row[0], doses=row[1])
        schedule = design._replace(course=course)
        totals.append(sample_volumes(fit, seed, course)[:, column])
        living.append(fit.map(outcomes.compute_log10_living, model, schedule)[:, -1])
    samples = np.array([totals, totals - totals[0], living - living[0]]).T
    quantiles = np.array([np.median(samples, 0), *interval(samples, level)])
    # Rounding makes equal schedules differ by exactly 0.
    return quantiles.transpose(1, 2, 0).reshape(len(days), -1).round(6) + 0.0
