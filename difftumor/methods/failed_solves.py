"""The failed solves of a run, and their causes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from difftumor.core.batching import batch_map
from difftumor.core.model import Model
from difftumor.core.problem import Problem

_OTHER_CAUSE = "other", "The solver succeeded, but the prediction or its likelihood is not finite."


class FailedSolves:
    """Collects the points at which solves failed. Their causes cost one more solve of each."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.count = problem, 0
        self._pending: list[Any] = []
        self._causes: Counter[tuple[str, str]] = Counter()  # by name and message

    def add(self, points: Any, is_failed: np.ndarray) -> FailedSolves:
        """Record the failed rows of `points`, which are positions or parameters; return self."""
        self.count += int(is_failed.sum())
        if is_failed.any() and type(self.problem.model).compute_status is not Model.compute_status:
            self._pending.append(jax.tree.map(lambda rows: np.asarray(rows)[is_failed], points))
        return self

    def merge(self, other: FailedSolves) -> None:
        """Add the failed solves of `other`."""
        self.count += other.count
        self._pending += other._pending
        self._causes += other._causes

    def build_diagnostics(self) -> dict[str, float]:
        """Return `failed_solves`, and `failed_solves: <cause>` for each cause that occurred."""
        counts = {f"failed_solves: {name}": count for (name, _), count in self._count_causes()}
        return {"failed_solves": self.count, **counts}

    def describe_causes(self) -> str:
        """Return a suffix for a failure's text, with each cause's count and message."""
        causes = [f"{n} {name}: {message}" for (name, message), n in self._count_causes()]
        return f" ({' '.join(causes).removesuffix('.')})" if causes else ""

    def _count_causes(self) -> list[tuple[tuple[str, str], int]]:
        if self._pending:
            points = jax.tree.map(lambda *batches: np.concatenate(batches), *self._pending)
            causes = [_OTHER_CAUSE] * len(jax.tree.leaves(points)[0])
            # Where several data sets fail, the newest one gives the cause.
            for status in batch_map(_compute_statuses, points, self.problem):
                # Equinox has no public way to get the names of an Enumeration.
                for name, item in status._enumeration._name_to_item.items():
                    if message := status._enumeration[item]:
                        is_cause = (status._value == item._value).reshape(len(causes), -1).any(1)
                        for row in np.flatnonzero(is_cause):
                            causes[row] = name, message
            self._causes.update(causes)
            self._pending = []
        return self._causes.most_common()


def _compute_statuses(point: Any, problem: Problem) -> list[Any]:
    params = point if isinstance(point, Mapping) else problem.constrain(point)
    params = problem.complete_parameters(params)
    statuses = [problem.model.compute_status(params, data.design) for data in problem.datasets]
    return [status for status in statuses if status is not None]
