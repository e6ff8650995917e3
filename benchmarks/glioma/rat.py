"""The calibration problem of rat09."""

import jax

from benchmarks.harness import data
from difftumor import Problem, batch_map
from difftumor.io.visits import read_visits
from difftumor.models.glioma import Glioma
from difftumor.studies.opal.stages import make_stages, split_visits


def files(rat="rat09"):
    return data("rat_glioma", rat, "visits.csv"), data("rat_glioma", rat, "brain.nii.gz")


def calibration():
    visits = read_visits(*files())
    return make_stages(visits, split_visits(visits, None, None, None), True)[1].data(0.1)


def problem(code, stage, refine=1):
    return Problem(Glioma(code, refine), *stage)


def prior_draws(problem, count):
    return batch_map(problem.sample_prior, jax.random.split(jax.random.key(0), count))
