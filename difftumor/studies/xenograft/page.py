"""The xenograft report, for readers who need no statistics."""

from collections.abc import Iterator

import pandas as pd

from difftumor.methods.changepoint.sampler import CHAIN_COUNT
from difftumor.report.page import Listing, Page, Plot, Section, cell_text
from difftumor.studies.xenograft import data_plots, fit_plots
from difftumor.studies.xenograft.arms import join_names
from difftumor.studies.xenograft.claims import ALPHA, NET_GROWTH
from difftumor.studies.xenograft.endpoints import FOLDS, RESPONSES, compute_weight_changes
from difftumor.studies.xenograft.features import UNITS
from difftumor.studies.xenograft.findings import NAMES, Findings, format_estimate
from difftumor.studies.xenograft.preview import MEANS_CAPTION, describe_counts

_CLAIM_MARKS = {True: "\xa0*", False: ""}

type Blocks = Iterator[str | Plot | Listing]


def build_page(findings: Findings) -> Page:
    parts = {
        "Growth curves": _describe_curves,
        "What each treatment did": _describe_features,
        "Differences between arms": _describe_differences,
        "Growth inhibition and response": _describe_inhibition,
        "Time to doubling and tripling": _describe_doubling,
        "Combinations": _describe_synergy,
        "Dose and response": _describe_doses,
        "Body weight": _describe_weights,
        "Mice for the next study": _describe_power,
        "How the table was read": _describe_input,
        "Checks of the computation": _describe_diagnostics,
    }
    sections = [Section(title, list(part(findings))) for title, part in parts.items()]
    return Page("Xenograft study", [s for s in sections if s.blocks], _describe_methods(findings))


def _describe_curves(findings: Findings) -> Blocks:
    yield Plot(
        "means",
        data_plots.plot_means(findings.data.frame, findings.controls),
        f"{MEANS_CAPTION} In separate panels, the dotted line is the control.",
    )
    yield Plot(
        "curves",
        fit_plots.plot_arm_curves(findings),
        "Grey: each tumor. Blue: the middle tumor by the model, counting the mice that have left "
        "too. Dashed: the middle one of those still measured, which falls too low once mice with "
        "large tumors leave. After half have left, the blue line is an extrapolation. Days count "
        "from the start of treatment, and each panel has its own time axis.",
    )
    yield Plot(
        "tumor_curves",
        fit_plots.plot_tumor_curves(findings),
        "Each tumor's volumes and its fitted curve (the posterior median), in one colour. ▼ marks "
        "a volume under the limit. Colours repeat after six tumors.",
    )


def _describe_features(findings: Findings) -> Blocks:
    yield (
        "A tumor that responds shrinks to its smallest volume, the nadir, and may then grow back. "
        "A rate of 0.1 means one halving, or one doubling, every 10 days. Each number is for the "
        "typical tumor among those that went through that phase, and a pause counts as a slow "
        f"regression. The true value lies in the range in brackets with {findings.percent} "
        "probability, if the model holds. A dash means that the phase was not clearly seen."
    )
    yield Plot(
        "features",
        fit_plots.plot_features(findings),
        f"Medians and {findings.percent} ranges; any control in orange.",
    )
    table = findings.tables["arms"]
    for names in (list(UNITS)[:4], list(UNITS)[4:]):
        if len(rows := table[table["feature"].isin(names)]):
            yield _tabulate_features(
                rows, rows.apply(format_estimate, axis=1), "Each tumor is in tumors.csv."
            )


def _tabulate_features(rows: pd.DataFrame, text: pd.Series, caption: str) -> Listing:
    keys = [key for key in ("arm", "versus") if key in rows]
    wide = rows.assign(text=text).pivot_table("text", keys, "feature", "first", sort=False)
    units = rows.groupby("feature")["unit"].first()
    headings = {name: f"{NAMES[name]} ({units[name]})" for name in NAMES if name in wide}
    return Listing(wide.fillna("–").reset_index(), {key: key for key in keys} | headings, caption)


def _describe_differences(findings: Findings) -> Blocks:
    table = findings.tables["contrasts"]
    if table.empty:
        return
    yield (
        "Each number is the arm's value minus that of the other, with a range for that difference "
        "alone. Among many ranges some leave out 0 by chance, so only those marked * are clear: "
        f"the chance that any of this report's clear differences is false is at most {ALPHA:.0%}. "
        "An unmarked difference is not shown to be 0. Net growth is the slope of the recorded "
        "volumes, for each pair of mice over the days that both were followed."
    )
    text = table.apply(format_estimate, axis=1) + table["different"].map(_CLAIM_MARKS)
    if len(rows := table[table["with_control"]]):
        yield _tabulate_features(
            rows, text, "Differences from the control, in the features that both have."
        )
    if table["with_control"].all():
        return
    yield Plot(
        "differences",
        fit_plots.plot_differences(findings),
        "All pairs. ▲: the arm of the row is clearly higher than the arm whose number heads "
        "the column. ▼: clearly lower. Dot: no clear difference. Blank: one of them lacks the "
        "feature. The numbers are in contrasts.csv.",
    )


def _describe_inhibition(findings: Findings) -> Blocks:
    table = findings.tables["arm_endpoints"]
    names = {
        "t_over_c": "T/C (%)",
        "tgi": "growth inhibition (%)",
        "slope": "slope of ln volume (per day)",
        "auc": "area under the curve (mm³·days)",
    }
    names = {name: heading for name, heading in names.items() if name in table}
    displayed = table.assign(
        **{name: table.apply(format_estimate, axis=1, args=(name,)) for name in names}
    )
    if "t_over_c" in names:
        displayed["t_over_c"] += table["different"].map(_CLAIM_MARKS)
    tumors = findings.tables["endpoints"]
    carried, short = int(tumors["carried_on"].sum()), int(tumors["slope"].isna().sum())
    yield Listing(
        displayed,
        {"arm": "arm", "mice": "mice"} | names,
        f"From the baseline to {_format_last_days(findings)}, without the model. * marks a clear "
        "difference from the control. T/C is the fold change "
        "as a share of the control's. Growth inhibition is the share of the control's gain in "
        "volume that was prevented; over 100% is shrinkage."
        + f" {carried} tumors that left earlier are carried on along their own slopes."
        * (carried > 0)
        + f" {short} tumors that were followed too briefly are left out." * (short > 0),
    )
    if len(classified := tumors[tumors["response"] != ""]):
        yield Plot(
            "waterfall",
            data_plots.plot_waterfall(classified),
            "Each tumor's lowest change from its baseline from day 10 on, coloured by its response "
            "class. ▲ marks a bar that is cut off.",
        )
    headings = ["complete response", "partial response", "stable", "progressive"]
    yield Listing(
        table,
        {"arm": "arm", "tumors": "tumors"} | dict(zip(RESPONSES, headings, strict=True)),
        "Tumors in each response class (mRECIST). Those not followed to day 10 have none.",
    )


def _describe_doubling(findings: Findings) -> Blocks:
    mice = {arm: findings.comparisons.get_mice(arm)[0] for arm in findings.data.arms}
    yield Plot(
        "kaplan_meier",
        data_plots.plot_kaplan_meier(mice, findings.controls),
        "Mice in which no tumor has yet reached two or three times its starting volume "
        "(Kaplan–Meier). A tick marks a mouse that left before that.",
    )
    table = findings.tables["log_rank"]
    rows = table[table["with_control"].astype(bool) & table["p"].notna()]
    texts = [f"{cell_text(row['p'])}{_CLAIM_MARKS[row['different']]}" for _, row in rows.iterrows()]
    tests = rows.assign(text=texts).pivot(index="arm", columns="endpoint", values="text")
    headings = {"arm": "arm"} | {f"median_{n}_day": f"median time to {n} (days)" for n in FOLDS}
    yield Listing(
        findings.tables["arm_endpoints"].join(tests, on="arm"),
        headings | {str(name): f"p against control, {name}" for name in tests},
        "A dash for a time means that under half of the mice got there. The p-values are from "
        "single log-rank tests. Only those marked * are clear, allowing for all tests in this "
        "report. log_rank.csv has all pairs, and adjusted p-values.",
    )


def _describe_synergy(findings: Findings) -> Blocks:
    if (table := findings.tables.get("synergy")) is None:
        return
    text = table.assign(median=table["ratio"]).apply(format_estimate, axis=1)
    headings = {"arm": "combination", "first": "of", "second": "and", "t_over_c": "T/C (%)"}
    yield Listing(
        table.assign(text=text),
        headings | {"expected": "expected (%)", "text": "found / expected", "verdict": "verdict"},
        f"On {_format_last_days(findings)}. If two treatments act independently (Bliss), their T/C "
        "values multiply. A ratio clearly under 1, allowing for all tests in this report, is "
        "synergy.",
    )


def _describe_doses(findings: Findings) -> Blocks:
    if (table := findings.tables.get("dose_response")) is None:
        return
    yield Plot(
        "dose_response",
        fit_plots.plot_dose_response(findings),
        f"Growth up to {_format_last_days(findings)} by dose. Blue: a sigmoid curve, fitted if "
        "there are four or more doses and two of them differ clearly. Orange: the dose with half "
        f"of the greatest effect (ED50) and its {findings.percent} range.",
    )
    yield Listing(
        table,
        {"series": "series", "doses": "doses", "mice": "mice", "ed50": "ED50"}
        | {"lower": "at least", "upper": "at most"},
        "A dash means that the data do not determine the number, as when the effect is still "
        "rising at the highest dose.",
    )


def _describe_power(findings: Findings) -> Blocks:
    if (table := findings.tables.get("power")) is None:
        return
    headings = {"stratum": "stratum"} if "stratum" in table else {}
    headings |= {"endpoint": "endpoint", "reduction_percent": "reduction (%)", "power": "power"}
    headings |= {"mice_per_arm": "mice per arm", "mice_per_arm_upper": "if mice vary more"}
    yield Listing(
        table.assign(
            endpoint=table["endpoint"].replace(
                {NET_GROWTH: "growth rate", "t_over_c": "tumor size"}
            )
        ),
        headings | {"mice_per_arm_adjusted": "for a clear difference here"},
        f"For one two-sided t test at {ALPHA:.0%}, with this study's variation between mice; with "
        f"that variation at the upper bound of its {findings.percent} range; and for a study with "
        "these arms, analysed as this one. Add mice for expected losses.",
    )


def _describe_weights(findings: Findings) -> Blocks:
    table = findings.tables["arm_endpoints"]
    if "worst_weight_change" in table and table["worst_weight_change"].count():
        changes = compute_weight_changes(findings.data)
        yield Plot(
            "weights",
            data_plots.plot_weights(changes, findings.data.arms),
            "Each mouse's weight, from its start.",
        )
        headings = {"worst_weight_change": "at its lowest (%)", "final_weight_change": "last (%)"}
        yield Listing(table, {"arm": "arm"} | headings, "Weight change, averaged over the mice.")


def _describe_input(findings: Findings) -> Blocks:
    counts = describe_counts(findings.data.frame)
    yield f"The analysis uses {counts}; volumes.csv has all that were read."
    yield from findings.data.notes


def _describe_diagnostics(findings: Findings) -> Blocks:
    worst = findings.tables["arms"].groupby("arm").agg({"r_hat": "max", "ess": "min"})
    table = findings.tables["shapes"].join(worst, on="arm")
    scatter = [
        100 * (2 ** float(fit.draws.params["noise_sd"].mean()) - 1)
        for fit in findings.fits.values()
    ]
    headings = {
        "arm": "arm",
        "pieces": "pieces",
        "three_piece_gain": "gain of a third piece",
        "three_piece_gain_se": "its standard error",
    }
    yield Listing(
        table.assign(scatter=scatter, r_hat=table["r_hat"].map("{:.3f}".format)),
        headings
        | {"scatter": "scatter around the curves (%)", "r_hat": "R-hat", "ess": "effective draws"},
        f"The computation ran {CHAIN_COUNT} times over. The runs agree if R-hat is at most 1.01, "
        "and were long enough with 400 effective draws. A third piece is used if its gain, in log "
        "probability of left-out volumes, is over two standard errors. Scatter far above the "
        "calipers' own error means that straight pieces fit poorly.",
    )
    if (table := findings.tables.get("sensitivity")) is not None:
        vague = table.filter(like="vague_").rename(columns=lambda name: name.removeprefix("vague_"))
        displayed = table.assign(
            usual=table.apply(format_estimate, axis=1), vague=vague.apply(format_estimate, axis=1)
        )
        yield Listing(
            displayed.assign(
                feature=[f"{NAMES[name]} ({UNITS[name]})" for name in table["feature"]]
            ),
            {
                "arm": "arm",
                "feature": "feature",
                "usual": "estimate",
                "vague": "with vaguer priors",
                "sensitive": "sensitive",
            },
            "The priors are what the model assumes before it sees the data.",
        )


def _format_last_days(findings: Findings) -> str:
    if len({stratum.until for stratum in findings.strata}) == 1:
        return f"day {findings.strata[0].until:g}"
    return join_names(f"day {stratum.until:g} in {stratum.name}" for stratum in findings.strata)


def _describe_methods(findings: Findings) -> str:
    model, limit = next(iter(findings.fits.values())).model, findings.data.limit
    priors = (
        "Priors were those of the original paper."
        if model.paper
        else "Tumors could also not regress, or not regrow, with probabilities estimated per arm. "
        "Priors were weakly informative: normal for means, half-normal for standard deviations "
        "and LKJ for correlations."
    )
    sentences = [
        "Log₂ tumor volumes were fitted with a Bayesian hierarchical changepoint model (Zhao et "
        "al., 2011) in difftumor, with a nadir for each tumor and rates for each "
        f"{'tumor' if model.slopes_per_tumor else 'mouse'}.",
        findings.describe_shapes(),
        priors,
        *[f"Information was shared among {join_names(group)}." for group in findings.borrowing],
        f"Volumes under the limit of quantitation ({limit:g} mm³) were left-censored."
        if limit
        else "",
        f"Posteriors were sampled by Metropolis within Gibbs in {CHAIN_COUNT} chains, and are "
        f"given as medians with {findings.percent} highest-density intervals.",
        "T/C (ratio of geometric mean fold changes) and growth inhibition on "
        f"{_format_last_days(findings)} have Welch and Fieller intervals. Growth was tested by "
        "comparing each pair of mice over their common follow-up, and times to doubling and "
        "tripling by log-rank tests, all with the mouse as the unit.",
        f"The family-wise error rate over all arms and endpoints was controlled at {ALPHA:.0%} by "
        "weighted Bonferroni and Holm procedures. Responses were classed by mRECIST (Gao et al., "
        "2015).",
        "ED50 values are from sigmoid Emax curves fitted to each mouse's slope by least squares, "
        "with profile intervals."
        if any(series.curve for series in findings.dose_series)
        else "",
    ]
    return " ".join(filter(None, sentences))
