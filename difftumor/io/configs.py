"""TOML configurations, checked against a schema. Every refusal names the key."""

import difflib
import hashlib
import os
import tomllib
import typing
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from difftumor.errors import InputError
from difftumor.io.cells import decode_text, read_bytes
from difftumor.io.paths import named_file

type ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

MAX_BYTES = 2**20
_MAX_DEPTH = 16


class Keys(pydantic.BaseModel):
    """A table of a configuration. It takes no other keys, and no text or `true` for a number."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Config:
    """A configuration's content, with its keys in lower case. Its paths start from `folder`."""

    name: str
    digest: str
    folder: Path
    content: dict[str, Any]

    def refusal(self, key: str, cause: str) -> InputError:
        return InputError(f"{self.name}: `{key}` {cause}")

    def unknown(self, key: str, given: str, known: Iterable[str], kind: str = "key") -> InputError:
        """The refusal of a name that is none of `known`."""
        names = {name.lower(): name for name in known}
        close = difflib.get_close_matches(given.lower(), names, 1)
        hint = f"Did you mean `{names[close[0]]}`? " if close else ""
        return self.refusal(key, f"is no known {kind}. {hint}Use: {', '.join(names.values())}.")

    def path(self, name: str) -> Path:
        if not name.isprintable():  # TOML reads the \t in "scans\tissue.nii" as a tab
            raise InputError(f"{name!r} has a backslash in double quotes. Write paths with /.")
        return named_file(self.folder, name)

    def checked[Schema: Keys](self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.content)
        except pydantic.ValidationError as error:
            # A misspelt key also leaves one missing, and is the better thing to report.
            first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            place = [part for part in first["loc"] if isinstance(part, str)]
            key = ".".join(place)
            if first["type"] == "extra_forbidden":
                raise self.unknown(key, place[-1], _keys_of(schema, place[:-1])) from None
            if first["type"] == "missing":
                raise self.refusal(key, "is missing. Add it.") from None
            cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if first["type"] in ("model_type", "dict_type"):
                cause = f"it should be a table, under [{key}]"
            shown = "" if isinstance(first["input"], dict) else f" cannot be {first['input']!r:.60}"
            raise self.refusal(key, f"{shown.strip() or 'is not valid'}: {cause}.") from None


def read_config(source: ConfigSource) -> Config:
    """Read a TOML file, or take a mapping of the same layout."""
    if isinstance(source, Mapping):
        name, folder, content, raw = "the configuration", Path(), source, repr(source).encode()
    else:
        name, folder, raw = str(source), Path(source).parent, read_bytes(Path(source), MAX_BYTES)
        # Text copied from a web page has no-break spaces.
        text = "\n".join(decode_text(raw, name)[0].replace("\xa0", " ").splitlines())
        try:
            content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name} is not valid TOML: {error}. Put text in straight quotes, write decimals "
                "with a point, and paths with /."
            ) from None
    return Config(name, hashlib.sha256(raw).hexdigest(), folder, _plain(content, name))


def _plain(value: Any, name: str, depth: int = 0) -> Any:
    """With keys in lower case, and Python's other sequences and paths as TOML would give them."""
    if depth > _MAX_DEPTH:
        raise InputError(f"{name} nests over {_MAX_DEPTH} levels deep. Check its brackets.")
    if isinstance(value, Mapping):
        uses = Counter(str(key).lower() for key in value)
        if twice := [key for key, count in uses.items() if count > 1]:
            raise InputError(f"{name}: `{twice[0]}` is given twice. Keep one.")
        return {str(key).lower(): _plain(part, name, depth + 1) for key, part in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(part, name, depth + 1) for part in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _keys_of(schema: Any, place: list[str]) -> list[str]:
    for key in place:
        annotation = schema.model_fields[key].annotation
        schema = next(iter(typing.get_args(annotation)), annotation)  # past `| None`
    return list(schema.model_fields)
