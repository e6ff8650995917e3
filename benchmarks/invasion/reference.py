"""What the invasion benchmarks share."""

import numpy as np
import pandas as pd

from benchmarks.harness import data
from difftumor.models.invasion import PAPER_VALUES

NAMES = list(PAPER_VALUES)


def converged():
    """The reference problem without noise, from 1,280 finite volumes."""
    return pd.read_csv(data("invasion", "converged.csv"))


def as_array(profiles):
    """A table of the reference layout, shaped (time, field, point)."""
    return profiles[["n", "f", "m"]].to_numpy().reshape(11, 80, 3).transpose(0, 2, 1)


def errors(estimate, truth=PAPER_VALUES):
    """Each parameter's relative error, along the last axis."""
    return np.stack([np.asarray(estimate[name]) / truth[name] - 1 for name in NAMES], -1)


def worst(relative):
    index = np.abs(relative).argmax()
    return f"{abs(relative[index]):.1%} ({NAMES[index]})"


def bcd_errors(fit, truth=PAPER_VALUES):
    """The errors after the published stages, from the particles on record, and after the polish."""
    last = [r for r in fit.rounds if r.stage < fit.rounds[-1].stage][-1]
    means = {name: values.mean() for name, values in last.samples.items()}
    return errors(means, truth), errors(fit.estimate, truth)
