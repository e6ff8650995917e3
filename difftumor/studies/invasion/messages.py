"""The results in words."""

import numpy as np

from difftumor.models.profile_errors import NOISE_FLOOR
from difftumor.report.page import cell_text
from difftumor.studies.invasion.setup import Setup
from difftumor.studies.invasion.tables import InvasionDetails

_METHODS = {
    "NUTS": "The posterior was sampled by the No-U-Turn Sampler in four chains.",
    "MAP": "The intervals come from a Laplace approximation that "
    "was checked against the posterior and, where it was off, corrected by importance sampling.",
    "ABC-SMC": "The posterior was approximated by ABC-SMC.",
    "ABC-BCD": "The estimate is the particle mean of ABC-BCD, which minimises the Bhattacharyya "
    "distance between means and variances over time, equation by equation.",
}
_DISAGREEMENT, _MIN_REPORTED_FRACTION = 0.1, 0.25


def describe_start(setup: Setup) -> str:
    if setup.from_paper:
        return "the paper's cluster of cells at time 0"
    return f"the first profile, at time {setup.profiles.times[0]:g}"


def build_answer(details: InvasionDetails) -> list[str]:
    fit, setup = details.fit, details.setup
    rows = details.parameters.dropna(subset="estimate").to_dict("records")
    estimates = [_format_estimate(row, setup) for row in rows if row["status"] != "fixed"]
    intervals = f", with {100 * details.level:g}% intervals" if fit.draws else ""
    lines = [f"The {setup.model.name} model by {fit.method}{intervals}: {'; '.join(estimates)}."]
    if fixed := [f"{r['parameter']} = {r['estimate']:g}" for r in rows if r["status"] == "fixed"]:
        lines[0] += f" Fixed: {', '.join(fixed)}."
    if vague := details.list_with_status("undetermined"):
        lines.append(
            f"These data cannot determine {', '.join(vague)}: values far apart fit about as well. "
            "Do not quote the estimate alone. Measure more fields or times, or fix what is known."
        )
    elif details.reference is not None and not details.list_with_status("at limit"):
        lines.append("The data determine every parameter that was fitted.")
    if fit.draws is None:
        lines.append(f"This method, {fit.method}, gives no intervals. For those, use NUTS.")
    return lines


def list_warnings(details: InvasionDetails) -> list[str]:
    setup, fit, reference, lines = details.setup, details.fit, details.reference, []
    if at_limit := details.list_with_status("at limit"):
        lines.append(
            f"The estimate of {', '.join(at_limit)} lies on its prior's limit, and the data point "
            "beyond it. That biases the other parameters too. Widen it with --prior NAME=LOW,HIGH."
        )
    missing = [
        n for n in setup.model.species if not (setup.from_paper or n in setup.first_profiles)
    ]
    if missing and setup.defaults.completion:
        lines.append(
            f"The first profile lacks {' and '.join(missing)}, so the start assumes "
            f"{setup.defaults.completion}. The intervals take that as true."
        )
    elif missing:
        verb = "start" if len(missing) > 1 else "starts"
        lines.append(f"The first profile lacks {' and '.join(missing)}, which {verb} at exactly 0.")
    if reference is None:
        return [*lines, "Gradient matching is a first look. Noise biases it, diffusivities most."]
    included = " The intervals include that." if fit.draws else ""
    if (fraction := reference.correlated_fraction) > _MIN_REPORTED_FRACTION:
        lines.append(
            f"The data depart from the fit in runs, not at random ({fraction:.0%} of the noise's "
            f"variance is correlated in space): the model or its start misses something.{included}"
        )
    if not reference.is_resolved:
        lines.append(
            f"The fronts are too sharp for {reference.resolution.cells} cells: a finer grid would "
            f"move a parameter by about {reference.solver_shift:.1%}.{included}"
        )
    optimum = reference.least_squares.fit.estimate
    differences = [
        f"{name} = {cell_text(float(optimum[name]))}"
        for name in details.list_with_status("determined")
        if not fit.draws and abs(fit.estimate[name] / optimum[name] - 1) > _DISAGREEMENT
    ]
    if differences:
        lines.append(
            f"The likelihood is highest at {', '.join(differences)}, over {_DISAGREEMENT:.0%} from "
            "this fit. Prefer NUTS or MAP for these data."
        )
    return lines


def describe_methods(details: InvasionDetails) -> str:
    setup, fit, reference = details.setup, details.fit, details.reference
    measured = ", ".join(setup.defaults.labels.get(name, name) for name in setup.profiles.fields)
    equations = setup.defaults.description.format(name=setup.model.name)
    text = f"We fitted {equations} to profiles of {measured} with difftumor. "
    if reference is None:
        return text + f"The parameters were estimated by {fit.method}, within their priors' ranges."
    walls = " by ".join(f"{low:g} to {high:g}" for low, high in setup.box)
    text += (
        f"The equations were solved from {describe_start(setup)}, on {walls} with closed walls, by "
        f"second-order finite volumes ({reference.resolution.cells} cells along each axis). "
    )
    if fit.draws:
        text += (
            "Means over replicates were taken as Gaussian around the solution, with a variance "
            f"estimated for each field, a floor of {NOISE_FLOOR:.1%} of its largest value, and an "
            "exponential correlation in space. The posterior was conditioned on the scores of "
            "weighted least squares, whose distribution includes that noise and, to first order, "
            f"the errors of the solver{'' if setup.from_paper else ' and of the first profile'}. "
            "Estimates are posterior modes, or means where the mode lies in a tail. "
            f"Intervals are equal-tailed at {100 * details.level:g}%. "
        )
    text += _METHODS[fit.method]
    if fit.diagnostics.get("polished"):
        text += " A last stage redrew the particles from their covariance until they settled."
    return text


def _format_estimate(row: dict, setup: Setup) -> str:
    label = setup.defaults.labels.get(row["parameter"], "")
    text = f"{label} {row['parameter']} = {format_value(row['estimate'], row)}".lstrip()
    text += "" if row["unit"] == "dimensionless" else f" {row['unit']}"
    if np.isnan(row["lower"]):
        return text
    return f"{text} ({format_value(row['lower'], row)} to {format_value(row['upper'], row)})"


def format_value(value: float, row: dict) -> str:
    """Enough digits to tell the ends of a narrow interval apart."""
    width = (row["upper"] - row["lower"]) / row["estimate"]
    if not 0 < width < 0.1:
        return cell_text(value)
    return f"{value:#.{min(2 - int(np.floor(np.log10(width))), 6)}g}".removesuffix(".")
