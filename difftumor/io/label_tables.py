"""BIDS lookup tables (`*_dseg.tsv`), which name the values of a label image."""

import csv
import re
from pathlib import Path

from difftumor.errors import InputError
from difftumor.io.paths import is_file


def find_label_table(image_path: Path) -> Path | None:
    """Return the TSV file with the image's stem, or else the `dseg.tsv` that it inherits."""
    stem = re.sub(r"(?i)\.(nii|img|hdr)(\.gz)?$", "", image_path.name)
    directory = image_path.absolute().parent
    if is_file(sidecar := directory / f"{stem}.tsv"):
        return sidecar
    entities = set(stem.split("_"))
    if "dseg" not in entities:
        return None
    ancestors = [directory, *directory.parents]
    is_root = [is_file(ancestor / "dataset_description.json") for ancestor in ancestors]
    for ancestor in ancestors[: is_root.index(True) + 1 if any(is_root) else 1]:
        if tables := [t for t in ancestor.glob("*dseg.tsv") if set(t.stem.split("_")) <= entities]:
            return max(tables, key=lambda table: (table.stem.count("_"), table.name))
    return None


def read_label_names(image_path: Path) -> dict[int, str]:
    """Return the name of each label value, or an empty dict if the image has no lookup table."""
    if (table_path := find_label_table(image_path)) is None:
        return {}
    try:
        content = table_path.read_bytes()
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        lines = content.decode(encoding, "replace").lower().strip().splitlines()
        rows = csv.DictReader(lines, delimiter="\t")
        return {int(row["index"]): row["name"].strip() for row in rows}
    except (OSError, csv.Error, AttributeError, KeyError, ValueError) as error:
        if not table_path.stem.endswith("dseg"):  # an unrelated table with the same stem
            return {}
        raise InputError(
            f"{table_path} cannot be read as the lookup table of {image_path.name}. It needs the "
            "tab-separated columns `index` (an integer) and `name`."
        ) from error


def classify_label_name(name: str, patterns: dict[str, str]) -> str | None:
    """Return the first key of `patterns` whose regular expression matches a word of `name`."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    return next((key for key, regex in patterns.items() if re.search(rf"\b({regex})", words)), None)
