"""Gradients with respect to a whole 1 mm image.

The atlas problem's final volume, with respect to 240 × 240 × 155 values, by reverse mode. Times are
warm; memory is the peak of the whole process so far.
"""

import resource

import jax
import jax.numpy as jnp

from benchmarks.harness import Row, best_times, data
from benchmarks.tissue.brain import PARAMS, atlas
from difftumor.models.glioma import Glioma

MODEL = Glioma("RD01")


def volume(images, scenario):
    if "start" in images:
        scenario = scenario.starting_from(images["start"])
    return MODEL(PARAMS | images, scenario)[0]


def seconds(*arguments):
    """Of the solve, and of its gradient."""
    compiled = jax.jit(volume), jax.jit(jax.grad(volume))
    return best_times([lambda f=f: jax.block_until_ready(f(*arguments)) for f in compiled])


def run():
    brain = atlas(data(), 1)
    whole = brain.scenario()
    cropped = MODEL.within_reach(PARAMS, whole)
    images = {name: jnp.full(brain.start.shape, value) for name, value in PARAMS.items()}
    images["start"] = jnp.asarray(brain.start)
    cases = [(name, "cropped", cropped) for name in images] + [("diffusivity", "uncropped", whole)]
    for name, extent, scenario in cases:
        forward, backward = seconds({name: images[name]}, scenario)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        text = f"{backward:.1f} s = {backward / forward:.1f} solves, {peak:.1f} GB"
        yield Row(f"{name.replace('_', ' ')}, {extent}", text, "5 solves, 4 GB")
