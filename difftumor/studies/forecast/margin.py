"""The cells that a graded image hides below its detection limit.

Where cells are sparse, growth is linear, so their density is a source further in after diffusion.
That source is fitted to the faint band that the image still shows, by multiplicative updates as in
Richardson–Lucy deconvolution. The margin then takes its slope from the band, place by place, and
follows the tissue.
"""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array
from skimage import measure

from difftumor.equations.solvers.grid import Field, radius_of
from difftumor.models.glioma import Glioma, Scenario
from difftumor.models.image_series import undetected_mean

_DEPTH = 0.45  # of the radius: how far inside the visible edge the source lies
_UPDATES, _RELAXATION = 24, 1.5


def hidden_depths(
    image: np.ndarray, scenario: Scenario, plateau: float, edge: float, grain: float
) -> Field:
    """The logarithm of the density over `edge`, also where that is too low to be shown.

    Args:
        plateau: The density of full tumor, roughly.
        edge: The lowest density that images show.
        grain: The standard deviation of their noise.
    """
    lesions = np.asarray(measure.label(image > 0, connectivity=image.ndim))
    largest = image[lesions == np.bincount(lesions[image > 0]).argmax()]
    grid, middle = scenario.grid, (np.quantile(largest, 0.95) + edge) / 2
    counts = np.array([largest.size, np.count_nonzero(largest > middle)])
    outer, inner = radius_of(counts * math.prod(grid.spacing), grid.ndim)
    decay_length = (outer - inner) / max(np.log(middle / edge), 0.2)
    # A Gaussian's tail decays over its variance divided by the distance from its centre.
    variance = max(_DEPTH * outer * decay_length, (1.5 * min(grid.spacing)) ** 2)
    field = grid.to_field(image)
    if scenario.tissue is not None:  # the radii are those of the tumor's mix of tissues
        variance /= np.mean(np.sqrt(np.asarray(scenario.tissue)[np.asarray(field) > 0])) ** 2
    scales = map(jnp.asarray, (variance, plateau, edge, grain))
    return _fitted_depths(scenario, field, *scales)


@eqx.filter_jit
def _fitted_depths(
    scenario: Scenario,
    shown: Field,
    variance: Array,
    plateau: Array,
    edge: Array,
    grain: Array,
) -> Field:
    @eqx.filter_jit  # One trace serves all calls.
    def diffused(field: Field) -> Field:
        start = eqx.tree_at(lambda scenario: scenario.start, scenario, field)
        params = {"diffusivity": variance / 2, "growth_rate": 0.0}
        return jnp.maximum(Glioma("RD01", refine=2).solve(params, start, lambda phi: phi)[0], 1e-12)

    def density(source: Field) -> Field:
        sparse = diffused(source)
        return sparse / (1 + sparse / (2 * plateau))  # crowding starts to tell within the band

    def update(_: int, source: Field) -> Field:
        fitted = density(source)
        seen = jnp.where(shown > 0, shown, undetected_mean(fitted, edge, grain))
        weight = scenario.grid.inside * (shown < (plateau + edge) / 2) / (fitted + edge)
        wanted, given = lax.map(diffused, weight * jnp.stack([seen, fitted]))
        return source * (wanted / given) ** _RELAXATION

    core = shown * diffused(shown) ** 4
    source = lax.fori_loop(0, _UPDATES, update, core * shown.sum() / core.sum())
    return jnp.log(density(source) / edge)
