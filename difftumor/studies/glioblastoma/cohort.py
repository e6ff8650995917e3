"""What the steps on images share: running many cases."""

import json
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.checkpoint import load_checkpoint, save_checkpoint
from difftumor.errors import InputError

_MAX_LISTED = 5


class Digest(NamedTuple):
    """An image that was read, without its voxels."""

    name: str
    digest: str


class CaseRows(NamedTuple):
    """All that one case adds to a result. `error` says why it added nothing."""

    tables: Mapping[str, list[dict[str, Any]]]
    inputs: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    failures: Sequence[str] = ()
    error: str = ""


class CohortRows(NamedTuple):
    """The rows of all cases. `tables["cases"]` says what became of each."""

    tables: dict[str, pd.DataFrame]
    inputs: list[Digest]
    warnings: list[str]
    failures: list[str]


def run_cases(
    process_case: Callable[..., CaseRows],
    cases: Sequence[Any],
    *settings: Any,
    worker_count: int = 1,
    checkpoint_keys: Mapping[str, str] | None = None,
) -> CohortRows:
    """Call `process_case(case, *settings)`. Invalid cases are reported; if all are, it raises.

    Args:
        checkpoint_keys: By case name, for work that does not go through `batch_map`.
    """
    keys = checkpoint_keys or {}
    stored = {name: load_checkpoint(key) for name, key in keys.items()}
    results = {name: CaseRows(*json.loads(x[0].item())) for name, x in stored.items() if x}
    pending = [case for case in cases if case.name not in results]
    jobs = (joblib.delayed(_run_case)(process_case, case, *settings) for case in pending)
    for case, rows in zip(pending, start_jobs(jobs, min(worker_count, len(pending))), strict=True):
        results[case.name] = rows
        progress.status(f"{len(results)} of {len(cases)} cases done")
        if keys and not rows.error:
            save_checkpoint(keys[case.name], [np.array(json.dumps(rows).encode())])
    return _join_cases({case.name: results[case.name] for case in cases})


def start_jobs(jobs: Iterable[Any], worker_count: int) -> Any:
    """Start `joblib.delayed` jobs, and return an iterator over their results, in order."""
    pool = joblib.Parallel(worker_count or 1, return_as="generator", max_nbytes=None)
    if sys.platform == "win32":
        return pool(jobs)
    # Workers inherit the signal mask. Unblocked, each would print a traceback on Ctrl-C.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool(jobs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_case(process_case: Callable[..., CaseRows], *arguments: Any) -> CaseRows:
    try:
        return process_case(*arguments)
    except InputError as error:
        return CaseRows({}, error=str(error))


def _join_cases(results: Mapping[str, CaseRows]) -> CohortRows:
    errors = [f"{name} was left out: {rows.error}" for name, rows in results.items() if rows.error]
    if len(errors) == len(results):
        first = next(iter(results.values())).error
        raise InputError("No case could be used. The first: " * (len(errors) > 1) + first)
    tables: dict[str, list[dict[str, Any]]] = {"cases": []}
    for name, rows in results.items():
        note = " ".join([rows.error, *rows.notes]).strip()
        tables["cases"].append({"case": name, "used": not rows.error, "note": note})
        for table, records in rows.tables.items():
            tables.setdefault(table, []).extend({"case": name, **row} for row in records)
    notes = [f"{name}: {note}" for name, rows in results.items() for note in rows.notes]
    return CohortRows(
        {table: pd.DataFrame(rows) for table, rows in tables.items()},
        [Digest(*image) for rows in results.values() for image in rows.inputs],
        _truncate_messages(errors) + _truncate_messages(notes),
        [f"{name}, {failure}" for name, rows in results.items() for failure in rows.failures],
    )


def _truncate_messages(messages: list[str]) -> list[str]:
    excess = len(messages) - _MAX_LISTED
    return messages[:_MAX_LISTED] + [f"cases.csv lists {excess} more like these."] * (excess > 0)
