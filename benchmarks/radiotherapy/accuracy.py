"""Forecasts for 51 head and neck patients.

Each patient is left out in turn, and every later scan is forecast from days 9, 16, 23 and 30 after
the first fraction. The score is the RMSE per patient and origin, in % of the volume at the first
fraction, averaged. Differences have 90% paired bootstrap intervals.
"""

from benchmarks.harness import Row, data
from difftumor.studies.radiotherapy import run_radiotherapy_backtest

TARGETS = {"default": "at most 12.3; aim 11.5", "map": "13 to 15"}


def files():
    return [data("radiotherapy", f"head_neck_{name}.csv") for name in ("volumes", "doses")]


def differences(result, metric, digits):
    rows = result.tables["differences"].query("method == 'default' and metric == @metric")
    for row in rows.itertuples():
        text = f"{row.difference:.{digits}f} ({row.lower:.{digits}f} to {row.upper:.{digits}f})"
        yield Row(f"`default` minus `{row.versus}`", text)


def run():
    result = run_radiotherapy_backtest(*files())
    assert result.converged, result.failures
    scores = result.tables["scores"].set_index("method")
    own = scores.loc["default"]
    yield Row("forecasts", f"{own['forecasts']:.0f}", "634")
    for method, score in scores["score"].items():
        yield Row(f"score of `{method}`", f"{score:.2f}", TARGETS.get(method, ""))
    yield from differences(result, "score", 2)
    yield Row("coverage of the default's 90% intervals", f"{own['coverage']:.1%}", "86% to 94%")
    yield Row("their interval score, in % of the starting volume", f"{own['interval_score']:.1f}")
