"""The files that tables and configurations name."""

import glob
import os
from pathlib import Path


def named_file(folder: Path, name: str) -> Path:
    """A path from `folder`, as Windows takes it: in quotes, with backslashes, in any case."""
    given = Path(os.path.expanduser(name.strip('"').replace("\\", "/")))  # noqa: PTH111, never raises
    path = folder / given
    if is_file(path) or given.is_absolute() or not given.parts:
        return path
    alike = list(folder.glob(glob.escape(given.as_posix()), case_sensitive=False))
    return alike[0] if len(alike) == 1 else path


# Unlike the methods of `Path`, these do not raise on a name that is too long or forbidden.
is_file, is_folder = os.path.isfile, os.path.isdir
