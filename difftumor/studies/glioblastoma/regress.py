"""Latent-factor Bayesian regression of an outcome on features, beside a GLM."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.errors import InputError
from difftumor.io.regression_tables import RegressionTable, read_regression_table
from difftumor.io.tables import TableSource
from difftumor.methods.spike_slab import sample_regressions
from difftumor.models.regression import (
    RegressionSummary,
    build_regression_problems,
    summarize_regression,
)
from difftumor.statistics import glm
from difftumor.statistics.factors import Predictors, build_predictors
from difftumor.statistics.validation import Predictive, assign_folds, compute_scores
from difftumor.studies.glioblastoma import regress_page
from difftumor.studies.glioblastoma.regress_page import BAYESIAN, COVARIATES, GLM, NULL
from difftumor.studies.result import Result, study

_MAX_FACTORS = 500
_MAX_MEMBERS = 12  # that coefficients.csv lists; loadings.csv has all
_MIN_INCLUDED = 40  # draws, to give an effect's size


@study("glioblastoma")
def run_glioblastoma_regress(
    table: TableSource,
    *,
    join: TableSource | None = None,
    outcome: str | None = None,
    event: str | None = None,
    region: str = "WT",
    predictors: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    covariates: Sequence[str] = (),
    factors: int | None = None,
    folds: int = 5,
    columns: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[Fit]:
    """Regress a continuous outcome or a censored survival time, with cross-validation.

    Args:
        table: One row per patient.
        join: A second table, matched by patient.
        outcome: Its column; by default the eventual volume of a joined `extent.csv`, or else
            the one survival time.
        event: The column that has 1 where a survival time ended in an event, and 0 if censored.
        region: Whose eventual volume to take.
        predictors: Patterns such as `GLCM_*`. By default all columns but those that restate the
            outcome or are unknown at diagnosis.
        exclude: Patterns of columns to leave out.
        covariates: Patterns of columns that enter on their own, as age and categories always do.
        factors: How many groups to form; by default as the correlations suggest.
        folds: Of the cross-validation.
    """
    check_level(level)
    if factors is not None and not 1 <= factors <= _MAX_FACTORS:
        raise InputError(f"The number of factors must be from 1 to {_MAX_FACTORS}, not {factors}.")
    if not 2 <= folds <= 10:
        raise InputError(f"The number of folds must be from 2 to 10, not {folds}.")
    data = read_regression_table(
        table,
        join=join,
        outcome=outcome,
        event=event,
        region=region,
        predictors=predictors,
        exclude=exclude,
        covariates=covariates,
        columns=columns,
    )
    progress.status("Finding the factors")
    assigned = assign_folds(data.censored, folds, seed)
    matrices = data.covariates.to_numpy(float), data.features.to_numpy(float)
    # No patient is in fold -1, so the first fit is to all of them.
    splits = [build_predictors(*matrices, assigned != fold, factors) for fold in range(-1, folds)]
    problems = build_regression_problems(splits, data.outcome.to_numpy(), data.censored)
    fits = sample_regressions(problems, seed=seed)
    summaries = list(map(summarize_regression, fits))
    tables, posterior = _tabulate_effects(data, splits[0], fits[0], summaries[0], level)
    predictives = [summary.predictive for summary in summaries]
    tables |= _compare_models(data, splits, predictives, assigned, level, seed)
    tables["left_out"] = data.left_out
    names = ["all patients", *(f"fold {fold + 1}" for fold in range(folds))]
    return Result(
        regress_page.write_summary(data, tables, summaries[0].any_factor_probability, level),
        tables,
        lambda: regress_page.build_page(data, tables, level, folds),
        fits[0],
        inputs=data.tables,
        failures=[
            f"{n}: {text}" for n, fit in zip(names, fits, strict=True) for text in fit.failures
        ],
        cautions=data.notes,
        diagnostics={
            "max_r_hat": max(fit.diagnostics["max_r_hat"] for fit in fits),
            "min_ess": min(fit.diagnostics["min_ess"] for fit in fits),
            "divergences": 0,
            "any_factor_probability": summaries[0].any_factor_probability,
        },
        posterior=posterior,
        settings={"outcome": data.name},
    )


def _tabulate_effects(
    data: RegressionTable, split: Predictors, fit: Fit, summary: RegressionSummary, level: float
) -> tuple[dict[str, pd.DataFrame], xr.DataTree]:
    """Give the effects per unit of a lone column, and per SD of a factor."""
    names, loadings = _name_predictors(data, split)
    draws = summary.effects / names.pop("divisor").to_numpy()
    effects = pd.DataFrame(_summarize_effect(x, level) for x in draws.reshape(-1, len(names)).T)
    table = names[["predictor"]].assign(inclusion_probability=summary.inclusion_probability)
    loadings = loadings.merge(table, on="predictor")
    table = pd.concat([table, effects, names.drop(columns="predictor")], axis=1)
    table = table.sort_values("inclusion_probability", ascending=False, kind="stable")
    variables = {
        stored: (("chain", "draw"), fit.samples[name].reshape(draws.shape[:2]))
        for stored, name in (("outcome_at_mean", "intercept"), ("residual_sd", "noise_sd"))
    } | {"coefficient": (("chain", "draw", "predictor"), draws)}
    posterior = xr.Dataset(variables, {"predictor": list(names["predictor"])})
    tables = {"coefficients": table.reset_index(drop=True), "loadings": loadings}
    return tables, xr.DataTree.from_dict({"posterior": posterior})


def _name_predictors(data: RegressionTable, split: Predictors) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the columns that each coefficient belongs to, and each feature's loading."""
    sds = dict(zip([*data.covariates, *data.features], split.scaling.sd, strict=True))
    rows, members = [(name, "unit", 1, name, sds[name]) for name in data.covariates], []
    if split.factors:
        loadings = pd.Series(split.factors.loading, data.features.columns)
        for _, group in loadings.groupby(split.factors.group):
            group = group[group.abs().round(6).sort_values(ascending=False, kind="stable").index]
            name = f"{group.index[0]}" + f" and {len(group) - 1} more" * (len(group) > 1)
            text = " ".join(group.index[:_MAX_MEMBERS]) + " …" * (len(group) > _MAX_MEMBERS)
            # A factor's sign is free; it rises with the feature that it is named after.
            sign = 1.0 if group.iloc[0] >= 0 else -1.0
            per, divisor = ("SD", sign) if len(group) > 1 else ("unit", sds[name])
            rows.append((name, per, len(group), text, divisor))
            members += [(feature, name, sign * loading) for feature, loading in group.items()]
    loadings = pd.DataFrame(members, columns=["feature", "predictor", "loading"])
    names = pd.DataFrame(rows, columns=["predictor", "per", "features", "members", "divisor"])
    return names, loadings.astype({"predictor": str})


def _summarize_effect(draws: np.ndarray, level: float) -> dict[str, float]:
    """Give an effect's size if it is included, and averaged over inclusion."""
    included, row = draws[draws != 0], {}
    included = included if len(included) >= _MIN_INCLUDED else np.full(2, np.nan)
    for prefix, values in (("", included), ("averaged_", draws)):
        statistics = np.append(values.mean(), interval(values, level)) + 0.0
        row |= zip(
            (f"{prefix}{n}" for n in ("estimate", "lower", "upper")), statistics, strict=True
        )
    return row


def _compare_models(
    data: RegressionTable,
    splits: Sequence[Predictors],
    bayesian: Sequence[Predictive],
    assigned: np.ndarray,
    level: float,
    seed: int,
) -> dict[str, pd.DataFrame]:
    progress.status("Fitting the GLMs")
    outcome, censored, names = (
        data.outcome.to_numpy(),
        data.censored,
        [*data.covariates, *data.features],
    )
    count = data.covariates.shape[1]
    count *= count <= np.sum(~censored) / 4  # or else the GLM must select among them too
    alternatives = {GLM: (glm.select_forward, count)}
    alternatives |= {COVARIATES: (glm.fit_glm, count)} if count else {}
    rows = [
        {"model": BAYESIAN, **compute_scores(bayesian, outcome, censored, assigned), "terms": ""}
    ]
    held_out = {BAYESIAN: Predictive.join_held_out(bayesian[1:], assigned)}
    for name, (method, count) in (alternatives | {NULL: (glm.fit_glm, 0)}).items():
        fits, predictives = [], []
        for split in splits:
            z, training = np.nan_to_num(split.z), split.training
            fits.append(method(z[training], outcome[training], censored[training], [*range(count)]))
            predictives.append(Predictive.from_normal(fits[-1].predict(z), fits[-1].sd))
        scores = compute_scores(predictives, outcome, censored, assigned, len(fits[0].columns) + 2)
        terms = " ".join(str(names[column]) for column in fits[0].columns)
        rows.append({"model": name, **scores, "terms": terms})
        held_out[name] = Predictive.join_held_out(predictives[1:], assigned)
    lower, upper = held_out[BAYESIAN].compute_interval(level, seed)
    values = {"observed": outcome, "predicted": held_out[BAYESIAN].estimate}
    values |= {"lower": lower, "upper": upper, "predicted_glm": held_out[GLM].estimate}
    predictions = {"patient": list(data.outcome.index), "fold": assigned + 1}
    predictions |= {name: np.exp(x) if data.survival else x for name, x in values.items()}
    return {
        "comparison": pd.DataFrame(rows),
        "predictions": pd.DataFrame(predictions | {"censored": censored}),
    }
