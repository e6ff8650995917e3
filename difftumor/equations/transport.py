"""The transport half of a split step: drifts, and stabilised steps of all other terms."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from difftumor.equations.solvers import legendre
from difftumor.equations.solvers.advection import advect
from difftumor.equations.solvers.grid import Field
from difftumor.equations.solvers.legendre import Polynomial
from difftumor.equations.solvers.pointwise import list_inputs
from difftumor.equations.spatial_design import Images
from difftumor.equations.system import System, Terms
from difftumor.equations.terms import Diffusion, Drift, Term

type Fields = dict[str, Field]

_STIFFNESS_MARGIN = 1.05


def classify_species(system: System) -> tuple[list[str], list[str]]:
    """Return the species on which any coefficient depends, and those that diffuse linearly."""
    t = system.interval_start
    images = system.evaluate_images(t, system.build_initial_state())
    terms, species = system.build_terms(t, images), system.model.species

    def is_linear(name: str) -> bool:
        def build_own_terms(images: Images) -> list[Any]:
            return _omit_drifts(system.build_terms(t, images)[name])

        match _omit_drifts(terms[name]):
            case [Diffusion(tensor=None) as term] if type(term) is Diffusion:
                return name not in list_inputs(build_own_terms, images)
        return False

    is_coupled = len(images) > len(species)  # Auxiliary fields may depend on any species.
    coupled = species if is_coupled else list_inputs(partial(system.build_terms, t), images)
    return list(coupled), list(filter(is_linear, terms))


class Transport(NamedTuple):
    """Half a step of transport, with the coefficients at `time`."""

    system: System
    time: Array
    images: Images
    terms: Terms
    step: Array
    linear_species: list[str]

    def compute_courant_rate(self) -> Any:
        medium = self.system.medium
        rates = [
            sum(term.compute_courant_rate(medium) for term in terms if isinstance(term, Drift))
            for terms in self.terms.values()
        ]
        return jnp.array([0.0, *rates]).max()

    def apply_drift(self, fields: Fields) -> Fields:
        medium, fields = self.system.medium, dict(fields)
        for name, terms in self.terms.items():
            if speeds := [t.compute_speeds(medium) for t in terms if isinstance(t, Drift)]:
                totals = tuple(
                    medium.grid.pad(jax.tree.reduce(jnp.add, parts))
                    for parts in zip(*speeds, strict=True)
                )
                fields[name] = advect(medium.grid, fields[name], totals, self.step)
        return fields

    def apply_diffusion(self, fields: Fields) -> tuple[Fields, Array, Array]:
        """Apply all terms but drifts.

        Returns:
            The fields, a bound on the terms' spectral radius, and the steps per unit of time that
            leave half of the stable span in reserve.
        """
        medium, fields = self.system.medium, dict(fields)
        nonlinear, bounds = {}, [jnp.zeros(2)]

        def build_polynomial(stiffness: Array, max_stages: int) -> Polynomial:
            bounds.append(stiffness * jnp.array([1, 1 / legendre.compute_stable_span(max_stages)]))
            return Polynomial.build(self.step, _STIFFNESS_MARGIN * stiffness, max_stages)

        for name, terms in self.terms.items():
            if name in self.linear_species:
                (term,) = _omit_drifts(terms)
                stiffness = term.estimate_stiffness(medium, fields[name], term)
                polynomial = build_polynomial(stiffness, legendre.MAX_STAGES)
                fields[name] += term.compute_change(medium, fields[name], polynomial)
            elif _omit_drifts(terms):
                nonlinear[name] = fields[name]
        if nonlinear:
            stiffness = self._estimate_stiffness(nonlinear)
            polynomial = build_polynomial(stiffness, legendre.MAX_NONLINEAR_STAGES)
            frozen = {name: image for name, image in self.images.items() if name not in nonlinear}
            changes = legendre.compute_nonlinear_change(
                _compute_transport, (self.system, self.time, frozen), nonlinear, polynomial
            )
            fields |= {name: fields[name] + change for name, change in changes.items()}
        stiffness, stability_rate = jnp.array(bounds).max(0)
        return fields, stiffness, stability_rate

    def _estimate_stiffness(self, fields: Fields) -> Array:
        build = partial(_build_terms, self.system, self.time, self.images)
        terms, slopes = eqx.filter_jvp(
            lambda fields: build(fields)[0], (fields,), (jax.tree.map(jnp.ones_like, fields),)
        )
        bounds = [
            sum(
                term.estimate_stiffness(self.system.medium, field, slope)
                for term, slope in zip(terms[name], slopes[name], strict=True)
                if isinstance(term, Term)
            )
            for name, field in fields.items()
        ]
        return jnp.array(bounds, float).max()


def _omit_drifts(terms: list[Any]) -> list[Any]:
    return [term for term in terms if not isinstance(term, Drift)]


def _build_terms(system: System, t: Array, frozen: Images, fields: Fields) -> tuple[Terms, Images]:
    """The terms but drifts of the species in `fields`, and the images that they are built from."""
    grid, species = system.medium.grid, system.model.species
    auxiliary = {name: image for name, image in frozen.items() if name not in species}
    rows = [fields[name] if name in fields else grid.to_field(frozen[name]) for name in species]
    images = system.to_images(t, rows, auxiliary) | auxiliary
    terms = system.build_terms(t, images)
    return {name: _omit_drifts(terms[name]) for name in fields}, images


def _compute_transport(arguments: tuple[System, Array, Images], fields: Fields) -> Fields:
    system, (terms, images) = arguments[0], _build_terms(*arguments, fields)
    distinct = {id(x): x for x in itertools.chain(*terms.values()) if isinstance(x, Term)}
    shared = {key: term.discretize(system.medium) for key, term in distinct.items()}
    terms = {name: [shared.get(id(x), x) for x in terms[name]] for name in fields}
    return {
        name: system.mask_fixed_regions(
            terms[name], system.compute_transport(terms[name], images[name])
        )
        for name in fields
    }
