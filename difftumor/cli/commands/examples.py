"""`demo` and `example`, from the `example` module of each study."""

import contextlib
import importlib
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer

from difftumor import studies
from difftumor.cli.options import Devices, Out, Seed
from difftumor.cli.running import print_output, run_study, session
from difftumor.errors import InputError
from difftumor.io.output_directory import lock_directory, lock_unused_directory, write_atomically
from difftumor.io.replacement import check_empty

if TYPE_CHECKING:
    from difftumor.studies.result import Result

STUDIES = sorted(path.parent.name for path in Path(studies.__file__).parent.glob("*/example.py"))
Study = Annotated[str, typer.Argument(metavar="STUDY", help=f"One of: {', '.join(STUDIES)}.")]


def register(app: typer.Typer) -> None:
    app.command()(demo)
    app.command()(example)


def demo(study: Study = "opal", out: Out = None, seed: Seed = 0, devices: Devices = None) -> None:
    """Run a study on simulated data."""
    command = f"demo-{study.lower()}"

    def call() -> Result:
        module = _example_module(study)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            module.write_example(Path(), seed)
            result = module.demo(Path(), seed)
        result.cautions = ["These data are simulated.", *result.cautions]
        result.command, result.input_paths = command, {}
        return result

    run_study(command, call, out, devices)


def example(study: Study, out: Out = None, seed: Seed = 0, devices: Devices = None) -> None:
    """Write simulated input files, to copy the layout from."""
    with session(devices):
        module = _example_module(study)
        default = Path("results", f"example-{study}")
        lock = lock_directory(out) if out else lock_unused_directory(default)
        with lock as directory, write_atomically(directory, check_empty) as staging:
            command = module.write_example(staging, seed)
    print_output(f"Wrote simulated data to {directory}. In that folder, run:\n{command}")


def _example_module(study: str) -> ModuleType:
    if study.lower() not in STUDIES:
        raise InputError(f"There is no study {study!r}. Choose from {', '.join(STUDIES)}.")
    return importlib.import_module(f"{studies.__name__}.{study.lower()}.example")
