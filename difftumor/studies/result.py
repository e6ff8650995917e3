"""What every study returns, and how it becomes a result folder."""

import functools
import html
import inspect
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import xarray as xr

from difftumor.core import runtime
from difftumor.core.tracing import freeze_user_code
from difftumor.io import folders, replacement
from difftumor.io.output_directory import write_atomically
from difftumor.io.paths import is_file
from difftumor.report.page import Page
from difftumor.report.plots import style

_PACKAGES = ("difftumor", "jax", "jaxlib", "numpyro", "blackjax", "diffrax", "numpy", "scipy")


class Input(Protocol):
    """A table or image that was read."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...


@dataclass(repr=False)
class Result[Details]:
    """A study's findings. `save` writes them as a result folder.

    Attributes:
        answer: The finding in plain words, as paragraphs.
        tables: By the name of their CSV file, without `.csv`.
        page: Builds the report.
        details: The fits and other objects behind the tables.
        failures: Why the computation has not converged; empty if it has.
        cautions: What else to know before the answer.
        diagnostics: Numbers for `run.json`: for samplers `max_r_hat`, `min_ess` and `divergences`.
        posterior: Draws in the layout of ArviZ.
        files: For each further file's name, what writes it to a path.
        settings: The arguments of the call, and what was chosen in place of their defaults.
        command: The command that computes it, such as `radiotherapy-fit`.
        input_paths: The resolved path of each input that is a file, by the input's name.
    """

    answer: Sequence[str]
    tables: Mapping[str, pd.DataFrame]
    page: Callable[[], Page]
    details: Details
    inputs: Sequence[Input] = ()
    failures: Sequence[str] = ()
    cautions: Sequence[str] = ()
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    posterior: xr.DataTree | None = None
    files: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    study: str = ""
    seconds: float = 0.0
    command: str = ""
    input_paths: Mapping[str, Path] = field(default_factory=dict)

    @property
    def converged(self) -> bool:
        return not self.failures

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the result folder. It replaces only an unedited result of the same analysis.

        In a cluster, call it in every process; the first one writes.
        """
        started = time.perf_counter()
        page, figures = self._render_page()  # plots may need solves, in which all processes share
        directory = Path(folder)
        if runtime.get_process_index() > 0:
            return directory
        record = self._build_record()
        record["input_paths"] = {
            name: replacement.get_relative_path(path, directory)
            for name, path in self.input_paths.items()
        }
        check_rerun = functools.partial(replacement.check_rerun, record=record)
        with write_atomically(directory, check_rerun) as staging:
            for name, table in self.tables.items():
                folders.write_table(table, staging / f"{name}.csv")
            for name, write in self.files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                write(staging / name)
            if self.posterior is not None:
                folders.write_netcdf(self.posterior, staging / folders.POSTERIOR)
            (staging / "report.html").write_text(page, "utf-8")
            for name, svg in figures.items():
                (staging / "figures").mkdir(exist_ok=True)
                (staging / "figures" / f"{name}.svg").write_bytes(svg)
            seconds = self.seconds + time.perf_counter() - started
            folders.write_record(staging, record | {"seconds": round(seconds, 2)})
        return directory

    def __repr__(self) -> str:
        failures = [f"NOT CONVERGED: {failure}" for failure in self.failures]
        return "\n".join([*failures, *self.cautions, *self.answer])

    def _repr_html_(self) -> str:
        page = html.escape(self._render_page()[0])
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 45rem; border: 0"></iframe>'

    def _render_page(self) -> tuple[str, dict[str, bytes]]:
        with style(), runtime.run_on_host():
            return self.page().render(self.answer, self._build_record())

    def _build_record(self) -> dict[str, Any]:
        return {
            "study": self.study,
            "command": self.command,
            "versions": {name: metadata.version(name) for name in _PACKAGES},
            "settings": self.settings,
            "seed": self.settings.get("seed", 0),
            "inputs": {source.name: source.digest for source in self.inputs},
            "devices": [str(device) for device in runtime.active_devices()],
            "processes": runtime.get_process_count(),
            "converged": self.converged,
            "failures": self.failures,
            "cautions": self.cautions,
            **self.diagnostics,
            "text_columns": {
                name: list(table.select_dtypes(exclude=["number", "bool", "boolean"]))
                for name, table in self.tables.items()
            },
        }


def study[**P, D](name: str) -> Callable[[Callable[P, Result[D]]], Callable[P, Result[D]]]:
    """Makes a function a study: it runs on a configured JAX, and its call is timed and recorded."""

    def decorate(function: Callable[P, Result[D]]) -> Callable[P, Result[D]]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Result[D]:
            started = time.perf_counter()
            runtime.require_precision()
            with freeze_user_code(), runtime.run_on_host():
                result = function(*args, **kwargs)
            call = inspect.signature(function).bind(*args, **kwargs)
            call.apply_defaults()
            result.settings = _describe_setting(call.arguments) | _describe_setting(result.settings)
            result.study, result.seconds = name, time.perf_counter() - started
            result.command = function.__name__.removeprefix("run_").replace("_", "-")
            names = [source.name for source in result.inputs]
            result.input_paths = {name: Path(name).resolve() for name in names if is_file(name)}
            return result

        return run

    return decorate


def _describe_setting(value: Any) -> Any:
    """A setting as JSON can hold it: a prior by its arguments, and data by their type alone."""
    if isinstance(value, Mapping):
        return {str(key): _describe_setting(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_describe_setting(part) for part in value]
    if value is None or isinstance(value, str | int | float | os.PathLike):
        return value
    if hasattr(value, "arg_constraints"):
        return {
            type(value).__name__: {name: getattr(value, name) for name in value.arg_constraints}
        }
    return value.item() if getattr(value, "shape", None) == () else f"<{type(value).__name__}>"
