"""Options that several commands take."""

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from difftumor.errors import InputError

Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="Folder for the results; by default a new one under results/."),
]
Seed = Annotated[int, Option(metavar="N", min=0, max=2**31 - 1, help="Seed of the random numbers.")]
Devices = Annotated[int | None, Option(metavar="N", help="Cores or GPUs to use; all by default.")]
Level = Annotated[float, Option(metavar="P", help="Probability inside each interval.")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="The column that has a role. Can be repeated."),
]
Sheet = Annotated[
    str | None,
    Option(metavar="NAME", help="The sheet or Prism table to read, by name or number."),
]
By = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="A column, such as the tumor model, whose values each have a control; 'none' pools.",
    ),
]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN=VALUE",
        help="Read only the rows with this value, or one of A,B. Can be repeated.",
    ),
]
Priors = Annotated[
    list[str] | None,
    Option(
        "--prior",
        metavar="NAME=LOW,HIGH",
        help="A uniform prior; one number fixes the parameter. Can be repeated.",
    ),
]


def pairs(option: str, given: list[str] | None) -> dict[str, str]:
    """The uses of a repeated option of the form KEY=VALUE."""
    found = {}
    for text in given or []:
        key, _, value = (part.strip() for part in text.partition("="))
        if not (key and value) or key in found:
            raise InputError(f"{option} {text}: write KEY=VALUE, and give each key once.")
        found[key] = value
    return found


def words(text: str | None) -> list[str] | None:
    """The items of a list with commas."""
    return None if text is None else [word.strip() for word in text.split(",") if word.strip()]


def numbers(option: str, text: str | None) -> list[float] | None:
    """The numbers of a list with commas."""
    try:
        return None if text is None else [float(word) for word in words(text) or []]
    except ValueError:
        raise InputError(f"{option} takes numbers, with commas between; not {text!r}.") from None


def priors(given: list[str] | None) -> dict[str, Any]:
    """The uses of `--prior`, as uniform priors and fixed values."""
    from numpyro.distributions import Uniform

    found = {}
    for name, text in pairs("--prior", given).items():
        ends = numbers(f"--prior {name}", text) or []
        ranged = len(ends) == 2 and ends[0] < ends[1]
        if not ((ranged or len(ends) == 1) and all(map(math.isfinite, ends))):
            raise InputError(f"--prior {name}={text}: give one number, or LOW,HIGH with LOW lower.")
        found[name] = Uniform(*ends) if ranged else ends[0]
    return found
