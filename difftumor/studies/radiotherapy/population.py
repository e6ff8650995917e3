"""The default forecaster: a HierarchicalModel of a cohort, and new tumors fitted under it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.fit import Fit, interval
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.errors import InputError
from difftumor.io.courses import Cohort
from difftumor.io.model_files import ModelFile, is_model_reference, load_model
from difftumor.io.population_files import Source
from difftumor.methods.scoring.new_subjects import sample_new_subjects
from difftumor.methods.scoring.population import fit_by_fisher_scoring
from difftumor.models import radiotherapy, scans
from difftumor.models.radiotherapy import LAWS, Course, Exponential, Growth, GrowthLaw, Radiotherapy

type Laws = Sequence[str | GrowthLaw] | None
type VolumeModel = Growth | Radiotherapy

MIN_PATIENTS = 3
_COVARIATES = ("starting_volume", "earlier_growth")
_DRAWS, _SHORT_WIDTH = 8192, 2
_SMALL_COHORT = 10
_MIN_COVARIATE_SDS = (0.2, 0.002)  # Smaller differences are noise, in any cohort.
_MAX_COVARIATE = 2.5  # In SDs. Effects are not extrapolated further.
_MAX_VOLUME_RATIO = 20  # A starting volume further from the cohort's range is in another unit.


@dataclass(frozen=True, repr=False)
class Population:
    """For each growth law, the Fit of a HierarchicalModel."""

    fits: tuple[Fit, ...]
    source: Source

    @property
    def models(self) -> list[Any]:
        return [vars(fit.problem.model)["model"].curve for fit in self.fits]

    @property
    def names(self) -> list[str]:
        return [model.name for model in self.models]

    @property
    def best(self) -> int:
        """The index of the model with the highest evidence."""
        return int(np.argmax([fit.log_evidence or -np.inf for fit in self.fits]))

    @property
    def failures(self) -> list[str]:
        pairs = zip(self.names, self.fits, strict=True)
        return [f"in the {name} population, {text}" for name, fit in pairs for text in fit.failures]

    @property
    def cautions(self) -> list[str]:
        text = f"The population rests on {self.source.patients} patients, so its priors matter."
        return [text] * (self.source.patients < _SMALL_COHORT)

    def check_cohort(self, cohort: Cohort, last_day: float) -> list[str]:
        """Reject tumors that this population cannot forecast, and return cautions for others."""
        source, starts = self.source, cohort.volumes[:, 0]
        if cohort.treated != (source.fraction_gy > 0):
            fitted, hint = ("without", "Leave out") if cohort.treated else ("with", "Give")
            raise InputError(f"The population was fitted {fitted} doses. {hint} --doses.")
        low, high = source.volume_range
        ratios = np.maximum(low / starts, starts / high)
        span = f"the population's starting volumes of {low:.3g} to {high:.3g}"
        if ratios[row := ratios.argmax()] > _MAX_VOLUME_RATIO:
            raise InputError(
                f"Patient {cohort.names[row]!r} starts at {starts[row]:.3g}, far from {span}. "
                "Give volumes in the unit of the cohort that it was fitted to."
            )
        cautions = self.cautions + name_tumors(f"Outside {span}", cohort.names[ratios > 2])
        if cohort.treated:
            sizes = np.sum(cohort.doses**2, 1) / cohort.doses.sum(1)
            cautions += name_tumors(
                f"The population had fractions of {source.fraction_gy:.3g} Gy. The effect of "
                "another size rests on the assumed α/β, for",
                cohort.names[np.abs(sizes / source.fraction_gy - 1) > 0.25],
            )
        extrapolation = (
            f"The population's scans end on day {source.horizon:g}. Later forecasts extrapolate "
            "the model, and nothing has tested their intervals."
        )
        return cautions + [extrapolation] * bool(last_day > source.horizon)

    def compute_median(self, samples: np.ndarray, case: Cohort, level: float) -> np.ndarray:
        return np.median(samples, 0)

    def __repr__(self) -> str:
        return f"Population of {self.source.patients} patients: {', '.join(self.names)}"


class Forecasts(NamedTuple):
    """Volumes shaped (5, case, scan): lower, lower quartile, median, upper quartile and upper.

    Attributes:
        volumes: Under `default` the best model's and, if there are several, each under its name.
        fits: For each model, the Fit of each case.
    """

    volumes: dict[str, np.ndarray]
    fits: list[list[Fit]]
    diagnostics: dict[str, float]
    failures: list[str]


def load_laws(laws: Laws) -> tuple[list[str | GrowthLaw], list[ModelFile]]:
    """Replace each FILE.py:CLASS by its law, and return those files."""
    laws = [laws] if isinstance(laws, str | GrowthLaw) else list(laws or ())
    files = {i: load_model(str(x), GrowthLaw) for i, x in enumerate(laws) if is_model_reference(x)}
    return [files[i].model if i in files else x for i, x in enumerate(laws)], list(files.values())


def select_models(
    treated: bool, laws: Laws, compartments: int = 2, alpha_beta: float = 10.0
) -> tuple[list[VolumeModel], list[ModelFile]]:
    """By default exponential growth under radiation, and every built-in law without it."""
    laws, files = load_laws(laws)
    models: dict[str, VolumeModel] = {}
    for law in laws or (["exponential"] if treated else list(LAWS)):
        if isinstance(law, str):
            if law.lower() not in LAWS:
                raise InputError(
                    f"There is no growth law {law!r}. Choose from {', '.join(LAWS)}, or give "
                    "FILE.py:CLASS."
                )
            law = LAWS[law.lower()]()
        if type(law) is Exponential:
            law = Exponential(may_shrink=not treated)
        models[law.name] = Radiotherapy(law, compartments, alpha_beta) if treated else Growth(law)
    return list(models.values()), files


def require_patients(cohort: Cohort, min_count: int, hint: str) -> None:
    if cohort.followed_patient_count < min_count:
        raise InputError(
            f"This needs at least {min_count} patients with a scan after their starting one, and "
            f"the table of volumes has {cohort.followed_patient_count}. {hint}"
        )


def describe_cohort(cohort: Cohort) -> Source:
    covariates = np.ma.masked_invalid(cohort.covariates)
    sds, starts, doses = covariates.std(0).filled(0), cohort.volumes[:, 0], cohort.doses
    return Source(
        patients=len(cohort),
        covariate_means=covariates.mean(0).filled(0).tolist(),
        covariate_sds=np.maximum(sds, _MIN_COVARIATE_SDS).tolist(),
        volume_range=(starts.min(), starts.max()),
        horizon=cohort.last_days.max(),
        fraction_gy=np.sum(doses**2) / doses.sum() if cohort.treated else 0.0,
        unchanged_share=cohort.repeat_counts.sum() / cohort.counts.sum(),
        scales=cohort.compute_scales(),
        covariates=np.array(_COVARIATES)[sds > 1e-9].tolist(),
    )


def build_designs(
    cohort: Cohort, sources: Sequence[Source], is_censored: bool = False
) -> list[scans.Scans]:
    """Build each tumor's design, under its own source or the only one."""
    means, sds = np.array([(s.covariate_means, s.covariate_sds) for s in sources]).swapaxes(0, 1)
    covariates = np.nan_to_num((cohort.covariates - means) / sds)
    limits = cohort.limits[:, 1:] / cohort.volumes[:, :1]
    is_censored |= bool(np.isfinite(limits).any())
    return [
        scans.Scans(Course(*course), row if is_censored else None, values)
        for *course, row, values in zip(
            *cohort.courses, limits, covariates.clip(-_MAX_COVARIATE, _MAX_COVARIATE), strict=True
        )
    ]


def build_problem(
    model: VolumeModel, source: Source, cohort: Cohort, is_censored: bool = False
) -> PopulationProblem:
    noise = scans.build_scan_noise(source.scales[0], source.has_repeats)
    priors = radiotherapy.scale_priors(model, *source.scales)
    designs = build_designs(cohort, [source], is_censored)
    population = scans.build_population_model(model, priors, noise, source.covariates)
    frame = _build_covariates(designs).set_axis(cohort.names)
    return population.build_problem(designs, list(cohort.relative), noise, priors, covariates=frame)


def fit_populations(
    models: Sequence[VolumeModel], cohorts: Sequence[Cohort], seed: int
) -> list[Population]:
    """Fit one population to each cohort."""
    cohorts = [cohort[cohort.counts > 0] for cohort in cohorts]
    sources = list(map(describe_cohort, cohorts))
    # One batch needs one model, so a term that any cohort lacks is left out of all.
    covariates = tuple(x for x in _COVARIATES if all(x in s.covariates for s in sources))
    shared = {"covariates": covariates} | (
        {} if all(s.unchanged_share for s in sources) else {"unchanged_share": 0.0}
    )
    sources = [source.model_copy(update=shared) for source in sources]
    is_censored = any(np.isfinite(cohort.limits[:, 1:]).any() for cohort in cohorts)
    problems = (
        [build_problem(m, *x, is_censored) for x in zip(sources, cohorts, strict=True)]
        for m in models
    )
    fits = zip(*(fit_by_fisher_scoring(batch, seed=seed) for batch in problems), strict=True)
    return list(map(Population, fits, sources, strict=True))


def fit_cases(
    populations: Sequence[Population], cases: Cohort, index: int, seed: int, draws: int = _DRAWS
) -> list[Fit]:
    """Fit each case under the model at `index` of its population."""
    designs = build_designs(cases, [population.source for population in populations])
    fits = [population.fits[index] for population in populations]
    covariates = _build_covariates(designs)[list(populations[0].source.covariates)].to_numpy()
    return sample_new_subjects(fits, designs, cases.relative, covariates, draws=draws, seed=seed)


def sample_volumes(fit: Fit, seed: int, course: Course | None = None) -> np.ndarray:
    """Draw the relative volumes that later scans would measure, none of them negative.

    Scans that are already measured are NaN. `course` replaces the case's fractions.
    """
    design, observed = fit.problem.design, np.asarray(fit.problem.observed)
    course, first = course or Course(*design.course), int(np.sum(~np.isnan(observed)))
    # The cost is cubic in the number of scans, so a short forecast omits the padding.
    is_short = len(np.unique(course.days[first:])) <= _SHORT_WIDTH
    columns = np.minimum(
        first + np.arange(_SHORT_WIDTH if is_short else len(observed)), len(observed) - 1
    )
    limits = None if design.limits is None else design.limits[columns]
    later = design._replace(course=course._replace(days=course.days[columns]), limits=limits)
    samples = np.maximum(fit.predict(later, noise=True, seed=seed), 0)
    offsets = np.arange(len(observed)) - first
    return np.where(offsets < 0, np.nan, samples[:, offsets.clip(0, len(columns) - 1)])


def sample_parameters(fit: Fit, count: int | None = None) -> dict[str, np.ndarray]:
    """Return a case's draws of the parameters of its volume model."""
    model: Any = fit.problem.model
    return fit.map(model.get_curve_parameters, fit.problem.design, count=count)


def forecast_cases(
    populations: Sequence[Population], cases: Cohort, level: float, seed: int, draws: int = _DRAWS
) -> Forecasts:
    """Forecast every scan that a case has not seen, from its own population."""
    fits, volumes = [], {}
    for index, name in enumerate(populations[0].names):
        progress.status(f"Forecasting from the {name} population")
        fits.append(fit_cases(populations, cases, index, seed, draws))
        volumes[name] = np.empty((5, *cases.seen.shape))
        for row, (fit, population) in enumerate(zip(fits[-1], populations, strict=True)):
            # With one seed for all cases, their sampling errors would not cancel in a score.
            samples = sample_volumes(fit, seed + row) * cases.volumes[row, 0]
            volumes[name][[0, 4], row] = interval(samples, level)
            volumes[name][[1, 3], row] = interval(samples, 0.5)
            volumes[name][2, row] = population.compute_median(samples, cases[[row]], level)
    best = np.array([population.best for population in populations])
    default = np.array(list(volumes.values()))[best, :, np.arange(len(cases))].swapaxes(0, 1)
    volumes = {"default": default} | (volumes if len(volumes) > 1 else {})
    return Forecasts(volumes, fits, *diagnose_cases(cases, fits))


def diagnose_cases(cases: Cohort, fits: list[list[Fit]]) -> tuple[dict[str, float], list[str]]:
    """Return the diagnostics and the failures of each model's fits to `cases`."""
    is_failed = np.any([[not fit.converged for fit in row] for row in fits], axis=0)
    cause = "the scans are far from anything that the model can give, so check them, for"
    diagnostics = {"min_ess": min(fit.diagnostics["min_ess"] for row in fits for fit in row)}
    return diagnostics, [text[:-1] for text in name_tumors(cause, cases.names[is_failed])]


def name_tumors(text: str, names: Any, max_count: int = 8) -> list[str]:
    """Return `text` followed by the distinct `names`; no sentence if there are none."""
    names = list(dict.fromkeys(names))
    suffix = f" and {len(names) - max_count} more" * (len(names) > max_count)
    return [f"{text}: {', '.join(names[:max_count])}{suffix}."] * bool(names)


def _build_covariates(designs: Sequence[scans.Scans]) -> pd.DataFrame:
    return pd.DataFrame([design.covariates for design in designs], columns=_COVARIATES)
