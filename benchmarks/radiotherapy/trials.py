"""Growth laws on lesions from five drug trials.

In every lesion with six or more scans, the last two are forecast from the earlier ones. Errors are
in `Lesion_normvol`. The command runs with an empty compilation cache, and fits four laws both
jointly and to each lesion. The difference has a 90% paired bootstrap interval.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, data, time_command
from benchmarks.radiotherapy.accuracy import differences
from difftumor import load_result

OPTIONS = "--column time=T_days --column volume=Lesion_normvol --duplicates mean".split()  # noqa: SIM905


def run():
    with tempfile.TemporaryDirectory() as folder:
        table, out = data("radiotherapy", "trial_lesions.csv"), Path(folder, "out")
        cost = time_command("radiotherapy", "backtest", table, *OPTIONS, "--out", out)
        result = load_result(out)
    yield Row("time", str(cost), "at most 180 s")
    forecasts, scores = result.tables["forecasts"], result.tables["scores"].set_index("method")
    complete = forecasts["predicted"].notna().groupby(forecasts["patient"]).all()
    yield Row("lesions that every method forecasts", str(complete.sum()), "all 641")
    for method, error in scores["mean_absolute_error"].items():
        target = "under that of `last_value`" * (method == "default")
        yield Row(f"mean absolute error of `{method}`", f"{error:.6f}", target)
    yield from differences(result, "mean_absolute_error", 6)
    yield Row("coverage of the default's 90% intervals", f"{scores['coverage']['default']:.1%}")
