"""A local source that is integrated together with a species' transport."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from difftumor.equations.solvers.grid import Field
from difftumor.equations.terms import Medium, Term
from difftumor.errors import InputError


class Exchange(Term):
    """The source k(`value` − u): exchange with a reservoir, such as the blood in vessels.

    It equals that reaction rate, but `SplittingSolver` does not split it from `Diffusion`. That
    permits longer steps where k is large in a few voxels.

    Args:
        rate: k, a number or an image, 0 or more.
        value: The reservoir's concentration, a number or an image.
    """

    rate: Any
    value: Any

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        difference = medium.to_field("The exchange value", self.value) - field
        return medium.to_field("The exchange rate", self.rate) * difference

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        raise InputError("Exchange has no flux. For this method, state it as a reaction rate.")

    def estimate_stiffness(self, medium: Medium, field: Field, slopes: Any) -> Array:
        return medium.compute_max_norm("The exchange rate", self.rate)
