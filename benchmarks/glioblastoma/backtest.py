"""Unseen extent on real masks.

The outer third of the shells is hidden, and the full volume predicted, for five regions in each
case. WT and ED share their shells. The model's form was chosen on the experts' masks; the masks
that `segment` draws for the same six cases played no part in that.
"""

from benchmarks.harness import Row, data
from difftumor.io.cases import find_cases
from difftumor.studies.glioblastoma import run_glioblastoma_extent


def summary(name, result, targets=("", "")):
    tests = result.tables["extent"].dropna(subset="backtest_error")
    errors, covered = tests[["backtest_error", "backtest_visible_error"]], tests["backtest_covered"]
    measured = (
        "median {:.1%} against {:.1%}; mean {:.1%} against {:.1%}; closer in {} of {}".format(
            *errors.median(), *errors.mean(), (errors.diff(axis=1).iloc[:, 1] > 0).sum(), len(tests)
        )
    )
    yield Row(f"{name}: error, against the visible volume's", measured, targets[0])
    width = (tests["backtest_upper"] - tests["backtest_lower"]) / tests["visible_volume"]
    measured = f"{covered.sum()} of {len(tests)}; median width {width.median():.0%} of the volume"
    measured += "" if result.converged else "; not all converged"
    yield Row(f"{name}: 90% intervals that cover", measured, targets[1])


def run():
    folder = data("glioblastoma", "brats")
    yield from summary("experts' masks", run_glioblastoma_extent(folder), ("lower", "at least 80%"))
    bare = {c.name: {k: v for k, v in c.sources if k != "mask"} for c in find_cases(folder)}
    yield from summary("masks from `segment`", run_glioblastoma_extent(bare))
