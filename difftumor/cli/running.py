"""What happens around every study call: set-up, progress, the result folder and the exit code."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difftumor import progress
from difftumor.errors import InputError, LostPeerError
from difftumor.io.output_directory import (
    OutputConflictError,
    get_hidden_sibling,
    lock_directory,
    lock_unused_directory,
)
from difftumor.io.replacement import check_unedited_result

if TYPE_CHECKING:
    from difftumor.studies.result import Result

BAD_INPUT, NOT_CONVERGED, LOST_PEER, SYSTEM_ERROR = 2, 3, 4, 5
_STORAGE_LOGGERS = "difftumor.core.checkpoint", "difftumor.core.compilation_cache"

_cluster: str | None = None


def global_options(
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="auto|HOST:PORT,COUNT,RANK",
            help="Share the work with other processes that run the same command.",
        ),
    ] = None,
) -> None:
    global _cluster
    _cluster = cluster


def run_study(name: str, call: Callable[[], Result], out: Path | None, devices: int | None) -> None:
    """Run `call`, which imports its study and parses its options, and save what it returns."""
    import jax

    from difftumor.core.checkpoint import checkpoints

    with session(devices), ExitStack() as stack:
        default, rank = Path("results", name), jax.process_index()
        directory = out or default
        if rank == 0:
            lock = lock_directory(out) if out else lock_unused_directory(default)
            directory = stack.enter_context(lock)
            check_unedited_result(directory, name)
        checkpoint_directory = get_hidden_sibling(out or default, f"checkpoint-{rank}")
        with checkpoints(checkpoint_directory):
            result = call()
            progress.status("Writing the report")
            conflict = _save_result(result, directory)
        if conflict:
            raise conflict
        if any(checkpoint_directory.glob("*.piece")):
            progress.note(
                f"{checkpoint_directory} holds the checkpoints of another, unfinished run. "
                "Delete it if you will not resume that run."
            )
    if rank == 0:
        print_output(f"{result!r}\nReport: {directory / 'report.html'}")
    if not result.converged:
        raise typer.Exit(NOT_CONVERGED)


def _save_result(result: Result, directory: Path) -> InputError | None:
    """Save `result` in `directory`; on a conflict, save it beside that and return the error."""
    try:
        result.save(directory)
    except OutputConflictError as conflict:
        with lock_unused_directory(directory.resolve()) as sibling:
            result.save(sibling)
        return InputError(f"{conflict.cause}. The new result is in {sibling} instead.")
    return None


@contextmanager
def session(devices: int | None) -> Iterator[None]:
    """Set JAX up, show progress, and turn bad input or a system error into one message."""
    from rich.console import Console
    from rich.text import Text

    from difftumor.core.runtime import configure

    spinner = Console(stderr=True).status("Starting")
    storage_warnings: list[str] = []  # Deferred, so that a full disk gives only its error.

    class Screen(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.DEBUG:
                spinner.update(Text(record.getMessage()))
            elif record.name in _STORAGE_LOGGERS:
                storage_warnings.append(record.getMessage())
            else:
                print(record.getMessage(), flush=True)  # `rich` keeps it above the spinner

    screen = Screen()
    progress.logger.setLevel(logging.DEBUG)
    progress.logger.addHandler(screen)
    try:
        with _report_errors(), spinner if spinner.console.is_terminal else nullcontext():
            configure(devices=devices, cluster=_cluster)
            yield
    finally:
        progress.logger.removeHandler(screen)
    for warning in storage_warnings:
        typer.echo(f"Warning: {warning}", err=True)


def print_output(text: str) -> None:
    with _report_errors():
        typer.echo(text)


@contextmanager
def _report_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(BAD_INPUT) from None
    except LostPeerError as error:
        typer.echo(f"Error: {error}", err=True)
        os._exit(LOST_PEER)  # an orderly exit would wait for the lost process
    except OSError as error:
        if error.errno == errno.EPIPE:  # Typer ends quietly when the reader of a pipe has gone.
            raise
        typer.echo(f"Error: {_describe_system_error(error)}", err=True)
        raise typer.Exit(SYSTEM_ERROR) from None


def _describe_system_error(error: OSError) -> str:
    cause = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    hint = "Free some disk space" if is_full else "Correct that"
    return f"{cause}. {hint}, and run the same command again."
