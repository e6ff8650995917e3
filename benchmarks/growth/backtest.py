"""Back-tests on real mice.

`growth --backtest` with default settings, but only Koch's model for the dosed mice. The error is
the mean absolute difference of log sizes. Times are CPU seconds, compilation included.
"""

import time

import difftumor as dt
from benchmarks.harness import Row, data

TABLES = {
    "66 untreated mice": ("breast_lm2.txt", {}),
    "32 mice on erlotinib or vehicle": (
        "erlotinib_gefitinib.csv",
        {"where": {"DRUGCAT": "0,1"}, "models": ["koch"]},
    ),
}


def run():
    for label, (file_name, options) in TABLES.items():
        started = time.process_time()
        result = dt.run_growth(data("growth", file_name), backtest=True, **options)
        models, scores = result.tables["models"], result.tables["scores"].set_index("method")
        measured = f"{models['converged'].sum()} of {len(models)}; best {models['model'][0]}"
        yield Row(
            f"{label}: converged models",
            f"{measured}; {len(result.failures)} failures; {time.process_time() - started:.0f} s",
        )
        errors = scores["mean_absolute_log_error"][["default", "last_value", "log_linear"]]
        measured = "{:.3f}; last value {:.3f}, straight line {:.3f}".format(*errors)
        yield Row(f"{label}: error", measured, "under both")
        yield Row(
            f"{label}: 90% intervals cover", f"{scores['coverage']['default']:.1%}", "85 to 95%"
        )
