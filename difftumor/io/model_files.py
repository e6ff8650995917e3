"""A user's model from `FILE.py:CLASS`. Loading it runs the file."""

import hashlib
import runpy
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from difftumor.core.model import Model
from difftumor.errors import InputError
from difftumor.io.cells import read_bytes


class ModelFile(NamedTuple):
    """A model, with the path and SHA-256 of the file that defines it."""

    model: Any
    name: str
    digest: str


def is_model_reference(value: object) -> bool:
    """Whether `value` is text that names a Python file, and not a built-in model."""
    return isinstance(value, str) and (".py:" in value or value.endswith(".py"))


def load_model(reference: str, base: type = Model) -> ModelFile:
    """Run the file of `reference`, and create its subclass of `base` without arguments."""
    file_name, _, class_name = reference.rpartition(".py:")
    if not (file_name and class_name):
        raise InputError(f"Name the model as FILE.py:CLASS; got {reference!r}.")
    path = Path(f"{file_name}.py")
    digest = hashlib.sha256(read_bytes(path)).hexdigest()
    try:
        classes = {
            name: value
            for name, value in runpy.run_path(str(path)).items()
            if isinstance(value, type) and issubclass(value, base)
        }
        model = classes[class_name]() if class_name in classes else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if model is None:
        raise InputError(
            f"{path} has no {base.__name__} class {class_name}. "
            f"It has: {', '.join(classes) or 'none'}."
        )
    return ModelFile(model, str(path), digest)
