"""What separates measured profiles from a PDE's solution: the noise, and the initial state."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy import interpolate

from difftumor.core.model import Model, Parameter, Params
from difftumor.core.noise import CorrelatedInSpace, Noise
from difftumor.equations.pde import PDE
from difftumor.errors import InputError
from difftumor.models.invasion import Assay
from difftumor.statistics.smoothing import fill_gaps, smooth

NOISE_FLOOR = 1e-3  # of a field's largest value: below it, the solver's error would steer the fit
_MAX_CORRELATED_FRACTION = 0.95  # The rest keeps the floor in force for smooth residuals.
_MIN_POSITIONS, _MIN_SMOOTHED_POSITIONS = 4, 8
_MAX_MODES = 64  # per field; each costs one solve


class _Weibull(dist.Weibull):
    def icdf(self, q: Any) -> Any:
        return self.scale * (-jnp.log1p(-q)) ** jnp.reciprocal(jnp.asarray(self.concentration))


class ProfileNoise(Noise):
    """Gaussian noise on means over replicates: variance floor² + (sd² + (cv × value)²) / count.

    Each field has its own sd and cv, as each comes from its own assay. Their Rayleigh priors
    vanish at 0, so a part that the data lack has a regular posterior (Chung et al., 2013).

    Attributes:
        largest: Of each field.
        counts: Of replicates, shaped (time, field, point).
    """

    largest: np.ndarray
    counts: np.ndarray
    fields: tuple[str, ...] = eqx.field(static=True)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {
            f"noise_{kind}_{field}": Parameter(_Weibull(scale, 2.0))
            for field, largest in zip(self.fields, self.largest, strict=True)
            for kind, scale in (("sd", largest / 3), ("cv", 0.5))
        }

    def compute_sd(self, params: Params, values: Array, counts: Any) -> Array:
        """The SD of `values`, which are shaped (..., field, point)."""
        sd, cv = (
            jnp.stack([params[f"noise_{kind}_{field}"] for field in self.fields])[:, None]
            for kind in ("sd", "cv")
        )
        floor = NOISE_FLOOR * self.largest[:, None]
        return jnp.sqrt(floor**2 + (sd**2 + (cv * values) ** 2) / counts)

    def find_informative_values(self, inverse_sds: np.ndarray) -> np.ndarray:
        """Mark the values that show the noise; 0 in `inverse_sds` marks a missing one.

        Where the floor alone sets the SD, residuals are near 0, and would pass for correlated.
        """
        ratios = inverse_sds.reshape(self.counts.shape) * NOISE_FLOOR * self.largest[:, None]
        return (ratios > 0) & (ratios <= max(0.5, 2 * ratios[ratios > 0].min()))

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        sd = self.compute_sd(params, predicted, self.counts)
        return dist.Normal(predicted, sd, validate_args=False)


def build_profile_noise(
    fields: tuple[str, ...], points: np.ndarray, values: np.ndarray, counts: np.ndarray
) -> CorrelatedInSpace:
    """`ProfileNoise` with a part that is correlated along the last axis of `points`.

    That part is what the model misses. The prior is uniform in its share of the SD, and puts its
    length between the spacing of the points and their extent.
    """
    line = points[:, -1]
    extent, spacing = np.ptp(line), np.median(np.diff(np.unique(line)))
    rows = np.unique(points[:, :-1].sum(1), return_inverse=True)[1]
    return CorrelatedInSpace(
        ProfileNoise(np.nanmax(values, axis=(0, 2)), np.maximum(counts, 1.0), fields),
        dist.LogNormal(np.log(extent * spacing) / 2, np.log(2 + extent / spacing) / 6),
        line + 1000 * extent * rows,  # Rows this far apart are independent.
        dist.DoublyTruncatedPowerLaw(-0.5, 1e-9, _MAX_CORRELATED_FRACTION),
    )


class MeasuredProfile:
    """One field's first profile, as a function of position.

    Args:
        values: At `points`; NaN if missing.
        should_smooth: Whether to fit a P-spline, where there are positions enough.
    """

    def __init__(
        self, label: str, points: np.ndarray, values: np.ndarray, should_smooth: bool
    ) -> None:
        is_present = ~np.isnan(values)
        nodes = [np.unique(x, return_inverse=True) for x in points[is_present].T]
        self.axes = [x for x, _ in nodes]
        image = np.full([len(x) for x in self.axes], np.nan)
        image[tuple(index for _, index in nodes)] = values[is_present]
        self.image, self.coverage = fill_gaps(self.axes, image), is_present.sum() / image.size
        if min(image.shape) < _MIN_POSITIONS or np.isnan(self.image).any():
            raise InputError(
                f"{label} is the start. It needs a grid of at least {_MIN_POSITIONS} positions "
                "along each axis."
            )
        should_smooth &= min(image.shape) >= _MIN_SMOOTHED_POSITIONS
        self.spline = smooth(self.axes, self.image) if should_smooth else None

    def evaluate(self, axes: Sequence[np.ndarray], degree: int = 1) -> np.ndarray:
        """The values on a tensor grid; if not smoothed, by interpolation of this `degree`."""
        if self.spline is not None:
            return np.maximum(self.spline.values(axes), 0)
        image = self.image
        for axis, (nodes, x) in enumerate(zip(self.axes, axes, strict=True)):
            spline = interpolate.make_interp_spline(nodes, image, degree, axis=axis)
            image = spline(np.clip(x, nodes[0], nodes[-1]))
        return np.maximum(image, 0)

    def build_modes(self, axes: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `count` smoothest cosines on a tensor grid, and their last-axis frequencies.

        They are orthonormal over the measured positions. Diffusion damps finer ones fastest.
        """
        extents = np.array([np.ptp(x) for x in self.axes])
        orders = np.array([*itertools.product(*(range(min(len(x), count)) for x in self.axes))])
        orders = orders[np.argsort(np.linalg.norm(orders / extents, axis=1), stable=True)[:count]]
        modes = np.full((len(orders), 1), self.coverage**-0.5)
        for nodes, x, order in zip(self.axes, axes, orders.T[..., None], strict=True):
            phases = np.pi * (np.interp(x, nodes, np.arange(len(nodes))) + 0.5) / len(nodes)
            cosines = np.sqrt((1 + (order > 0)) / len(nodes)) * np.cos(order * phases)
            modes = (modes[:, :, None] * cosines[:, None]).reshape(len(orders), -1)
        return modes, np.pi * orders[:, -1] / self.image.shape[-1]


class UncertainInitialState(eqx.Module):
    """An initial state that was measured, with its errors as parameters.

    `initial_error_<field>` holds the amplitudes of cosine modes, in SDs of the noise at their
    frequency, so they depend on the noise's parameters. `initial_curvature`
    blends linear (0) and cubic (1) interpolation.

    Attributes:
        linear, cubic, modes, frequencies, spacings: By field; images are flat.
        complete: Adds the species that were not measured.
    """

    linear: dict[str, np.ndarray]
    cubic: dict[str, np.ndarray]
    modes: dict[str, np.ndarray]
    frequencies: dict[str, np.ndarray]
    spacings: dict[str, np.ndarray]
    noise: CorrelatedInSpace
    complete: Callable[[dict[str, Any]], dict[str, Any]] = eqx.field(static=True)

    def __init__(
        self,
        profiles: Mapping[str, MeasuredProfile],
        axes: Sequence[np.ndarray],
        noise: CorrelatedInSpace,
        complete: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        self.noise, self.complete = noise, complete
        self.linear, self.cubic, self.modes, self.frequencies, self.spacings = {}, {}, {}, {}, {}
        for name, profile in profiles.items():
            self.linear[name], self.cubic[name] = (
                profile.evaluate(axes, k).ravel() for k in (1, 3)
            )
            self.modes[name], self.frequencies[name] = profile.build_modes(axes, _MAX_MODES)
            self.spacings[name] = np.asarray(np.diff(profile.axes[-1]).mean())

    @property
    def parameters(self) -> dict[str, Parameter]:
        errors = {
            f"initial_error_{name}": Parameter(dist.Normal(np.zeros(len(modes))))
            for name, modes in self.modes.items()
        }
        curvature = {"initial_curvature": Parameter(dist.Normal(0.0, 1.0))}
        return errors | curvature

    def __call__(self, params: Params) -> dict[str, Array]:
        noise: Any = self.noise.noise
        fraction, state = params["noise_space_fraction"], {}
        for name, linear in self.linear.items():
            values = jnp.maximum(
                linear + params["initial_curvature"] * (self.cubic[name] - linear), 0
            )
            counts = 1 / jnp.mean(1 / noise.counts[0], axis=1, keepdims=True)
            sd = noise.compute_sd(params, values, counts)[noise.fields.index(name)]
            # The spectral density of the noise's correlation, which is autoregressive.
            rho = jnp.exp(-self.spacings[name] / params["noise_space_scale"])
            spectrum = (1 - rho**2) / (1 - 2 * rho * jnp.cos(self.frequencies[name]) + rho**2)
            amplitudes = params[f"initial_error_{name}"] * jnp.sqrt(1 + fraction * (spectrum - 1))
            # The error is additive where the value is well above `sd`, and keeps it positive.
            state[name] = values * jnp.exp(
                sd / jnp.hypot(values, sd) * (amplitudes @ self.modes[name])
            )
        return self.complete(state)


class ProfileModel(Model):
    """A PDE on an `Assay`, whose start is replaced by an `UncertainInitialState`."""

    pde: PDE
    initial_state: UncertainInitialState

    @property
    def name(self) -> str:
        return self.pde.name

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {**self.pde.parameters, **self.initial_state.parameters}

    def __call__(self, params: Params, design: Assay) -> Array:
        return self.pde(
            params, eqx.tree_at(lambda assay: assay.start, design, self.initial_state(params))
        )
