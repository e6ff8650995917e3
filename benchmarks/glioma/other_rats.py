"""The other rats.

`difftumor opal` with no option but the mask.
"""

from benchmarks.glioma.command import finding, opal
from benchmarks.harness import Row


def run():
    for name in ("rat05", "rat06"):
        yield Row(name, finding(opal(name)[1]))
