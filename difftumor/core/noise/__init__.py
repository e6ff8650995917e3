"""Noise models: how measurements scatter around a model's prediction.

A setting is a number, an array with one value per measurement, a function of the design that
returns either, or a prior. A prior makes it a parameter of the Problem, named `noise_<setting>`, or
`noise_<setting>.<key>` in a pytree of noise models.
"""

from difftumor.core.noise.base import Noise, Setting
from difftumor.core.noise.censoring import Censored, log_tail_probability
from difftumor.core.noise.dependent import CorrelatedInSpace, CorrelatedInTime, RandomWalk
from difftumor.core.noise.independent import (
    Gamma,
    LogNormal,
    LogStudentT,
    Normal,
    Poisson,
    StudentT,
)
from difftumor.core.noise.residuals import DependentResiduals

__all__ = [
    "Censored",
    "CorrelatedInSpace",
    "CorrelatedInTime",
    "DependentResiduals",
    "Gamma",
    "LogNormal",
    "LogStudentT",
    "Noise",
    "Normal",
    "Poisson",
    "RandomWalk",
    "Setting",
    "StudentT",
    "log_tail_probability",
]
