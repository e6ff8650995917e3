"""NUTS against SMC.

RD01 on the calibration of rat09, and PF04 on simulated areas with 5% noise in a brain of 19 × 21
voxels. For the mean and the SD of each parameter, the gap between the two samplers is divided by
its Monte Carlo error; the largest of 4 to 16 such scores is expected near 2.
"""

import jax
import numpy as np

from benchmarks.glioma import rat
from benchmarks.harness import Row
from difftumor import Problem, noise, nuts, smc
from difftumor.models.glioma import Glioma, Scenario
from tests.toys import round_brain


def simulated_problem():
    model, scenario = Glioma("PF04"), Scenario(*round_brain(19), 0.25, [0.5, 1, 2])
    unobserved = Problem(model, scenario, np.full(3, np.nan), noise.Normal(cv=0.05))
    truth = {name: prior.mean for name, prior in unobserved.priors.items()}
    return Problem(model, scenario, unobserved.simulate(jax.random.key(0), truth), unobserved.noise)


def largest_score(fits):
    summaries = [fit.summary() for fit in fits]
    error = summaries[1]["sd"] * np.sqrt(sum(1 / fit.diagnostics["min_ess"] for fit in fits))
    gaps = (summaries[0][["estimate", "sd"]] - summaries[1][["estimate", "sd"]]).abs()
    return max((gaps["estimate"] / error).max(), (gaps["sd"] / error * np.sqrt(2)).max())


def run():
    for problem in (rat.problem("RD01", rat.calibration()), simulated_problem()):
        fits = [nuts(problem, warmup=200, draws=250), smc(problem)]
        state = "both converged" if all(fit.converged for fit in fits) else "not converged"
        measured = f"{largest_score(fits):.1f}; {state}"
        yield Row(f"{problem.model.name}: largest gap, in Monte Carlo errors", measured, "under 3")
