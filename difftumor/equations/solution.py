"""The result of solving an equation: its states, and a status that names the cause of a failure."""

import equinox as eqx
from jaxtyping import Array, Bool


class Status(eqx.Enumeration):
    """The outcome of a solve. It can be traced and batched; `Status[status]` is its message."""

    successful = ""
    max_steps_reached = (
        "The solver reached max_steps before the last observation time. The solution may diverge; "
        "if it does not, increase max_steps."
    )
    inaccurate = (
        "Shorter steps keep changing the solution by over 1%. It may be chaotic; if it is not, "
        "increase refine."
    )
    nonfinite = "The state or its derivative became NaN or infinite."
    negative_diffusivity = "A diffusivity is negative."
    indefinite_tensor = "A diffusion tensor is not positive definite."
    invalid_times = (
        "An observation or dose time is not finite or precedes the initial time, or a duration is "
        "negative."
    )
    crop_reached = (
        "The solution reached the cut of a cropped design. Crop it for larger parameters, or use "
        "the whole design."
    )
    step_size_underflow = (
        "The step size fell below the floating-point resolution of time. The solution has a "
        "singularity, or its derivative is discontinuous."
    )


def record_failure(status: Status, has_failed: Bool[Array, ""], cause: Status) -> Status:
    """Return `cause` if `has_failed` and `status` has no earlier cause, or else `status`."""
    return Status.where(has_failed & (status == Status.successful), cause, status)


class Solution(eqx.Module):
    """The `states` by name, each with observation times along its first axis, and the `status`."""

    states: dict[str, Array]
    status: Status

    @property
    def is_successful(self) -> Bool[Array, ""]:
        """Whether `status` is `Status.successful`."""
        return self.status == Status.successful
