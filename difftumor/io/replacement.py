"""The rule for replacing a result: only by a rerun, and only if no input or edit is lost."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from difftumor.io.folders import RECORD, compute_digest, list_files, read_record
from difftumor.io.output_directory import OutputConflictError


def check_empty(directory: Path) -> None:
    if directory.is_dir() and any(directory.iterdir()):
        raise OutputConflictError(f"{directory} is not empty")


def check_unedited_result(directory: Path, command: str) -> None:
    """Reject a `directory` that holds anything but an unedited result of `command`."""
    record = read_record(directory)
    digests = record.get("files", {})
    for path in list_files(directory):
        name = path.relative_to(directory).as_posix()
        is_unedited = name in digests and path.is_file() and digests[name] == compute_digest(path)
        if not (is_unedited or (name == RECORD and digests)):
            raise OutputConflictError(f"{directory} holds {name}, which would be lost")
    if (stored_command := record.get("command", command)) != command:
        raise OutputConflictError(
            f"{directory} holds a result of {stored_command}, which would be lost"
        )


def check_rerun(directory: Path, record: Mapping[str, Any]) -> None:
    """Reject a `directory` that the run with the `run.json` content `record` must not replace.

    A rerun has the same command, and reads every input of the stored run: either the same file,
    edited or not, or the same content. Its options may differ.
    """
    for name, path in record["input_paths"].items():
        if not (Path(path).is_absolute() or path.startswith("../")):
            raise OutputConflictError(f"{directory} holds the input {name}, which would be lost")
    check_unedited_result(directory, record["command"])
    stored = read_record(directory)
    if "command" in stored and record["command"].startswith("demo-"):
        return  # A demo's inputs follow from its options.
    if "command" not in stored:  # Release 0.2: the names of settings and tables identify it.
        for key in ("settings", "text_columns"):
            if not set(stored.get(key, ())) <= set(record[key]):
                raise OutputConflictError(
                    f"{directory} holds a result of another command, which would be lost"
                )
    digests, paths = set(record["inputs"].values()), set(record["input_paths"].values())
    for name, digest in stored.get("inputs", {}).items():
        if digest not in digests and stored.get("input_paths", {}).get(name) not in paths:
            raise OutputConflictError(
                f"{directory} holds a result from another input ({name}), which would be lost"
            )


def get_relative_path(path: Path, directory: Path) -> str:
    """Return the resolved `path` as seen from `directory`; absolute if on another drive."""
    directory = directory.resolve()
    if path.anchor == directory.anchor:
        path = path.relative_to(directory, walk_up=True)
    return path.as_posix()
