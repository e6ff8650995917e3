"""The sentences, plots and page of a growth study."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from difftumor.core.fit import Fit, interval
from difftumor.core.hierarchy_problem import PopulationProblem, require_population
from difftumor.methods.population.subjects import simulate_subjects
from difftumor.report.page import Listing, Page, Plot, Section, cell_text
from difftumor.report.plots import BLUE, GREY, VERMILION, legend_above, panels
from difftumor.studies.growth.backtest import BASELINES, KNOWN_VISITS
from difftumor.studies.growth.problems import Cohort, Settings

_SUBJECTS_PER_FIGURE, _MAX_PLOTTED_SUBJECTS = 36, 144
_MAX_BINS, _MIN_BIN_SIZE = 10, 10
_PERCENTILES = (10, 50, 90)


@dataclass(frozen=True)
class Report:
    """`fit` is that of the best model."""

    cohort: Cohort
    fit: Fit
    tables: Mapping[str, pd.DataFrame]
    settings: Settings
    level: float
    seed: int

    @property
    def problem(self) -> PopulationProblem:
        return require_population(self.fit.problem, "run_growth")

    @property
    def size_label(self) -> str:
        unit = self.cohort.source.unit.replace("3", "³").replace("2", "²")
        return f"size ({unit or 'unit of the table'})"

    def summarize(self) -> list[str]:
        """The answer, as paragraphs."""
        name, ranking, cohort = self.problem.model.name, self.tables["models"], self.cohort
        data = f"{len(cohort.observations):,} sizes of {len(cohort.subjects):,} subjects"
        first = f"The {name} model was fitted to {data}."
        if len(ranking) > 1 and self.fit.converged:
            others = ranking[1:]
            is_close = others["elpd_difference"] > -2 * others["elpd_difference_se"]
            first = f"Of {len(ranking)} models of {data}, {name} best predicts a left-out subject."
            if is_close.any():
                names = ", ".join(others["model"][is_close])
                first += f" It is within two standard errors of {names}."
        rows = self.tables["parameters"].query("model == @name")
        rows = rows[rows["parameter"].isin(self.problem.subject_model.parameters)]
        values = [
            f"{parameter} {cell_text(estimate)} ({cell_text(lower)} to {cell_text(upper)})"
            + f" {unit.replace('size', self.cohort.source.unit or 'size')}".rstrip()
            for _, parameter, estimate, lower, upper, unit in rows.itertuples(index=False)
        ]
        values += [
            f"{key} is fixed at {cell_text(float(x))}"
            for key, x in self.problem.fixed.items()
            if not np.ndim(x)
        ]
        answer = [
            first,
            f"The typical subject, with {self.level:.0%} intervals: {'; '.join(values)}.",
        ]
        if "scores" in self.tables:
            scores = self.tables["scores"].set_index("method")
            errors = scores["mean_absolute_log_error"][["default", *BASELINES]]
            answer.append(
                f"From the first {KNOWN_VISITS} visits, later sizes are forecast with a mean error "
                f"of {errors.iloc[0]:.2f} in log size, against {errors.iloc[1]:.2f} for the last "
                f"value and {errors.iloc[2]:.2f} for a straight line in log size. The "
                f"{self.level:.0%} intervals hold {scores['coverage']['default']:.0%} of them."
            )
        return answer

    def build_page(self) -> Page:
        name, percent = self.problem.model.name, f"{self.level:.0%}"
        ranking = {"model": "model", "elpd_difference": "Δ elpd", "elpd_difference_se": "± SE"}
        ranking |= {"uncertain_subjects": "subjects with Pareto k over 0.7"}
        ranking |= {"log_evidence": "log evidence", "log_evidence_se": "± sampling SE"}
        ranking |= {"converged": "converged"}
        parameters = {key: key for key in ("model", "parameter", "unit")}
        parameters |= {"estimate": "median", "lower": f"{percent} from", "upper": "to"}
        caption = (
            "An SD between subjects is on the log scale for a positive parameter. The units size "
            "and dose are those of the table."
        )
        sections = [
            Section("Ranking", [Listing(self.tables["models"], ranking)]),
            Section("Parameters", [Listing(self.tables["parameters"], parameters, caption)]),
        ]
        if self.fit.draws:
            sections.append(Section(f"Predictive check of {name}", [self._plot_predictive_check()]))
            sections.append(Section(f"Each subject under {name}", list(self._plot_subjects())))
        if "scores" in self.tables:
            headers = {"method": "method", "mean_absolute_log_error": "error in log size"}
            headers |= {"mean_absolute_error": f"error in {self.size_label}"}
            headers |= {"coverage": f"inside the {percent} interval", "forecasts": "forecasts"}
            blocks = [Listing(self.tables["scores"], headers), self._plot_forecasts()]
            sections.insert(1, Section("Back-test", blocks))
        if notes := [*self.cohort.source.notes, *self.cohort.notes]:
            sections.append(Section("The table as read", notes))
        return Page("Tumor growth in a population", sections, self._describe_methods())

    def _flatten_visits(self, values: np.ndarray) -> np.ndarray:
        """From (draw, subject, visit) to (draw, observation), in the order of the table."""
        rows = self.cohort.observations
        visits = rows.groupby("subject").cumcount()
        return values[:, self.cohort.subjects.get_indexer(pd.Index(rows["subject"])), visits]

    def _label_axes(self, figure: Figure, axes: list[Axes], x_label: str = "day") -> None:
        for panel in axes:
            panel.set_yscale("log")
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
        figure.supxlabel(x_label, fontsize="medium")
        figure.supylabel(self.size_label, fontsize="medium")

    def _plot_predictive_check(self) -> Plot:
        rows, doses = self.cohort.observations, self.cohort.doses
        simulated = self._flatten_visits(simulate_subjects(self.fit, count=400, seed=self.seed))
        days = rows["day"] - rows["subject"].map(self.cohort.start_days)
        is_dosed = rows["subject"].isin(doses["subject"]).to_numpy()
        strata = {"not dosed" * bool(len(doses)): ~is_dosed, "dosed": is_dosed}
        strata = {title: mask for title, mask in strata.items() if mask.any()}
        figure, axes = panels(len(strata), height=3.8, sharey=True)
        for panel, (title, mask) in zip(axes, strata.items(), strict=True):
            bin_count = int(np.clip(mask.sum() // _MIN_BIN_SIZE, 1, _MAX_BINS))
            bins = bin_count * (days[mask].rank(method="min").to_numpy() - 1) // mask.sum()
            members = [np.flatnonzero(mask)[bins == number] for number in np.unique(bins)]
            centers = [days.iloc[indices].mean() for indices in members]
            panel.plot(days[mask], rows["volume"][mask], ".", color=GREY, ms=3, label="measured")
            for percentile in _PERCENTILES:
                is_median = percentile == 50
                draws = np.array([np.percentile(simulated[:, i], percentile, 1) for i in members])
                measured = [np.percentile(rows["volume"].iloc[i], percentile) for i in members]
                style = {"color": BLUE, "alpha": 0.35 if is_median else 0.18, "lw": 0}
                bounds = interval(draws.T, self.level)
                panel.fill_between(
                    centers, *bounds, label="simulated percentiles" * is_median, **style
                )
                line, label = "-" if is_median else "--", "measured percentiles" * is_median
                panel.plot(centers, measured, line, color=VERMILION, label=label)
            panel.set_title(title)
        self._label_axes(figure, axes, "days from the start")
        legend_above(figure, axes[0])
        caption = (
            f"The 10th, 50th and 90th percentiles of the sizes, and their {self.level:.0%} ranges "
            "in 400 simulated cohorts with the same visits and doses. Where large tumors left the "
            "study early, late measurements lie under the simulated ones."
        )
        return Plot("predictive_check", figure, caption)

    def _plot_subjects(self) -> Iterator[Plot]:
        draws = self._flatten_visits(self.fit.predict(count=400))
        lower, upper = interval(draws, self.level)
        rows = self.cohort.observations.assign(fit=np.median(draws, 0), lower=lower, upper=upper)
        series = [part for part in self.cohort.split_by_subject(rows) if len(part)]
        batches = itertools.batched(
            series[:_MAX_PLOTTED_SUBJECTS], _SUBJECTS_PER_FIGURE, strict=False
        )
        doses = self.cohort.doses
        for number, batch in enumerate(batches, 1):
            figure, axes = panels(
                len(batch), columns=6, height=1.4 if len(batch) > 6 else 2.4, sharey=True
            )
            for panel, part in zip(axes, batch, strict=True):
                subject = part["subject"].iloc[0]
                panel.fill_between(part["day"], part["lower"], part["upper"], alpha=0.25, lw=0)
                panel.plot(part["day"], part["fit"], color=BLUE)
                for flag, marker in (0, "o"), (-1, "v"), (1, "^"):
                    points = part[part["censoring"] == flag]
                    panel.plot(points["day"], points["volume"], marker, color="black", ms=2.5)
                days = doses["day"][doses["subject"] == subject]
                panel.plot(
                    days,
                    0 * days + 0.04,
                    "|",
                    color=VERMILION,
                    transform=panel.get_xaxis_transform(),
                )
                panel.set_title(subject[-20:], pad=2)
                panel.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            self._label_axes(figure, axes)
            start = (number - 1) * _SUBJECTS_PER_FIGURE
            caption = (
                f"Subjects {start + 1} to {start + len(batch)} of {len(series):,}: the curve "
                f"at the visits, without noise, and its {self.level:.0%} interval. Triangles are "
                "censored sizes, and ticks are doses."
            )
            yield Plot(f"subjects_{number}", figure, caption)

    def _plot_forecasts(self) -> Plot:
        rows = self.tables["forecasts"].query("method == 'default'")
        figure, (panel,) = panels(height=3.8)
        is_covered = rows["observed"].between(rows["lower"], rows["upper"])
        for mask, color, label in (is_covered, BLUE, "inside"), (~is_covered, VERMILION, "outside"):
            points = rows["predicted"][mask], rows["observed"][mask]
            panel.plot(
                *points, ".", color=color, ms=4, label=f"{label} the {self.level:.0%} interval"
            )
        limits = rows["observed"].agg(["min", "max"])
        panel.plot(limits, limits, color=GREY)
        panel.set_xscale("log")
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
        self._label_axes(figure, [panel], f"forecast {self.size_label}")
        legend_above(figure, panel)
        return Plot("backtest", figure, "Measured sizes against the default method's forecasts.")

    def _describe_methods(self) -> str:
        problem, starts = self.problem, self.cohort.start_days
        effects = ", ".join(problem.hierarchy.varying_names)
        walk = " and a random walk" * (self.settings.noise == "walk")
        start = f"day {starts.iloc[0]:g}" if starts.nunique() == 1 else "each subject's first day"
        return (
            f"Nonlinear mixed-effects models were fitted with difftumor. In {problem.model.name}, "
            f"{effects} varied between subjects by normal random effects, on the log scale for "
            f"positive parameters. Log sizes had independent normal errors{walk}. The built-in "
            f"models start on {start}, and their priors were scaled to the table. The posterior "
            f"({len(next(iter(self.fit.samples.values()))):,} draws) came from Laplace's "
            "method, corrected by importance sampling. "
            "Models were ranked by their log predictive density of each left-out subject (elpd)."
        )
