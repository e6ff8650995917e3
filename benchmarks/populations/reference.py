"""Two cohorts of mice, against nlmixr2.

Each figure is the posterior median. Those in the last column are nlmixr2 5.0's maximum-likelihood
estimates for the same models, by FOCEi and by SAEM. Typical values should lie within 5% of them,
`potency` within 15%, and SDs between them or within 20% of the nearer.
"""

import difftumor as dt
from benchmarks.harness import Row
from benchmarks.populations.models import build_breast_problem, build_erlotinib_problem

BREAST = {
    "alpha": (0.573, 0.577),
    "beta": (0.0712, 0.0718),
    "alpha_between_subject_sd": (0.200,),
    "beta_between_subject_sd": (0.261,),
    "alpha_beta_between_subject_correlation": (0.997,),
    "noise_sd": (0.19,),
}
ERLOTINIB = {
    "growth_rate": (0.140, 0.145),
    "linear_rate": (75.8, 79.6),
    "potency": (0.00064, 0.00070),
    "initial_volume": (111.5, 110.6),
    "growth_rate_between_subject_sd": (0.29, 0.26),
    "linear_rate_between_subject_sd": (0.71, 0.70),
    "potency_between_subject_sd": (0.46, 0.28),
    "initial_volume_between_subject_sd": (0.41, 0.41),
    "noise_sd": (0.205, 0.207),
}


def list_rows(cohort, fit, references):
    assert fit.converged, fit.failures
    for name, values in references.items():
        estimate = float(fit.estimate[name])
        error = min((estimate / value - 1 for value in values), key=abs)
        measured = f"{estimate:.3g} ({error:+.0%} from the nearer)"
        yield Row(f"{cohort}: `{name}`", measured, ", ".join(map(str, values)))


def run():
    yield from list_rows("66 untreated", dt.fit_mixed_effects(build_breast_problem()), BREAST)
    yield from list_rows("32 dosed", dt.fit_mixed_effects(build_erlotinib_problem()), ERLOTINIB)
