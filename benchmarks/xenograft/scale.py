"""A large study.

`difftumor xenograft TABLE` with no options and an empty compilation cache.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, data
from benchmarks.xenograft.commands import measured


def run():
    with tempfile.TemporaryDirectory() as name:
        folder, table = Path(name), data("xenograft", "pdxe_breast.csv")
        yield Row(f"`{table.name}`, 849 curves", measured(table, folder, None), "300 s, 4 GB")
