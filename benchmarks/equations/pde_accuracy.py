"""Accuracy of PDEs.

200 prior draws of each model, against `refine=10`. The error is the largest difference in any
voxel, species and time, over that species' largest value at that time, or a thousandth of its
largest at any time if that is more.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

import difftumor as dt
from benchmarks.equations.pde_models import build_cases, sample_parameters
from benchmarks.harness import Row


def compute_states(params, model, design):
    states = model.compute_solution(params, design).states
    return jnp.stack([images.reshape(len(images), -1) for images in states.values()])


def measure_errors(model, design, count):
    params = sample_parameters(model, count)
    fine_model = dataclasses.replace(model, refine=10, max_steps=10**5)
    coarse, fine = (dt.batch_map(compute_states, params, m, design) for m in (model, fine_model))
    scales = abs(fine).max(-1)
    scales = np.maximum(scales, 1e-3 * scales.max(-1, keepdims=True))
    return np.max(abs(coarse - fine).max(-1) / scales, axis=(1, 2))


def run():
    for model, design in build_cases():
        errors = measure_errors(model, design, 200)
        measured = f"median {np.nanmedian(errors):.2%}, largest {np.nanmax(errors):.2%}"
        yield Row(model.name, f"{measured}; {np.isnan(errors).sum()} failures", "1%; 1 failure")
