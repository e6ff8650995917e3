"""The paper's noise study.

200 copies of `converged.csv` with gamma noise at each of five levels. The bias is the error of the
mean estimate, for the worst of the six parameters. MAP starts from the weak form and estimates the
noise too. Estimates keep to the paper's uniform priors.

![Mean estimates against the noise level](invasion_noise.svg)
"""

import equinox as eqx
import numpy as np

from benchmarks.harness import PAGES, Row
from benchmarks.invasion.reference import NAMES, as_array, converged, errors, worst
from difftumor.core.fit import Fit
from difftumor.io.profiles import read_profiles
from difftumor.methods.gauss_newton import run_fisher_scoring
from difftumor.methods.gradient_matching import gradient_matching
from difftumor.methods.particles import positions_of
from difftumor.models.invasion import Haptotaxis
from difftumor.report import plots
from difftumor.studies.invasion.example import with_noise
from difftumor.studies.invasion.setup import Resolution, build_setup

LEVELS = (0.01, 0.025, 0.05, 0.075, 0.1)
DATA_SETS = 200
LABELS = {"spline": "gradient matching, spline", "weak": "gradient matching, weak", "map": "MAP"}


def estimates(problem, data):
    """Each method's estimates for each data set, and how many MAP fits settled."""
    found = {}
    for form in ("spline", "weak"):
        problems = (eqx.tree_at(lambda p: p.observed, problem, values) for values in data)
        fits = [gradient_matching(each, form=form).estimate for each in problems]
        found[form] = {name: np.array([fit[name] for fit in fits]) for name in NAMES}
    noise = {n: np.full(len(data), 0.05 if "cv" in n else 0.002) for n in problem.noise.parameters}
    starts = {}
    for name, values in found["weak"].items():  # Noise can drive an estimate onto a bound.
        low, median, high = problem.priors[name].icdf(np.array([0.01, 0.5, 0.99]))
        starts[name] = np.where((low < values) & (values < high), values, median)
    later = np.where(np.isnan(problem.observed), np.nan, data)
    peaks = run_fisher_scoring(
        problem,
        positions_of(problem, starts | noise),
        observed=later,
        jacobian=False,
    )
    found["map"] = Fit.from_positions(problem, "MAP", peaks.position[None]).samples
    return found, peaks.converged.sum()


def draw(relative):
    with plots.style():
        figure, axes = plots.panels(len(NAMES))
        for index, (panel, name) in enumerate(zip(axes, NAMES, strict=True)):
            panel.axhline(0, color=plots.GREY, lw=0.8)
            for method, label in LABELS.items():
                percent = 100 * np.array(relative[method])[..., index]
                panel.plot(LEVELS, percent.mean(1), ".-", label=label)
                panel.fill_between(LEVELS, *np.quantile(percent, [0.05, 0.95], 1), alpha=0.15)
            panel.set(xlabel="noise (CV)", ylabel=f"error in {name} (%): mean, middle 90%")
            panel.yaxis.label.set_size(8)
        plots.legend_above(figure, axes[0])
        PAGES.mkdir(parents=True, exist_ok=True)
        (PAGES / "invasion_noise.svg").write_bytes(plots.to_svg(figure))


def run():
    clean = converged()
    priors = {name: parameter.prior for name, parameter in Haptotaxis().parameters.items()}
    setup = build_setup(read_profiles(clean), Haptotaxis(), "paper", None, priors, None)
    problem, relative, settled = (
        setup.build_simple_problem(Resolution(80, 0.5)),
        {m: [] for m in LABELS},
        0,
    )
    for index, cv in enumerate(LEVELS):
        seeds = index * DATA_SETS + np.arange(DATA_SETS)
        found, count = estimates(
            problem, np.array([as_array(with_noise(clean, cv, s)) for s in seeds])
        )
        settled += count
        for method in LABELS:
            relative[method].append(errors(found[method]))
        biases = "; ".join(worst(relative[method][-1].mean(0)) for method in LABELS)
        target = "MAP at most 2%; the paper's spline has 61%" if cv == 0.1 else ""
        yield Row(f"bias at CV {cv}: spline; weak; MAP", biases, target)
    yield Row("MAP fits that settled", f"{settled} of {len(LEVELS) * DATA_SETS}", "all")
    draw(relative)
