"""Time of the backtest, and of one forecast.

Commands run in a new process and write the whole report. Cold is with an empty compilation cache.
"""

import tempfile

from benchmarks.harness import Row, best_time, time_command
from benchmarks.radiotherapy.accuracy import files
from difftumor.studies.radiotherapy import forecast_patient, run_radiotherapy_forecast
from difftumor.studies.radiotherapy.example import simulate_cohort


def run():
    volumes, doses = files()
    with tempfile.TemporaryDirectory() as folder:
        cost = time_command("radiotherapy", "backtest", volumes, "--doses", doses, "--out", folder)
    yield Row("backtest of the 51 patients, cold", str(cost), "at most 30 s")

    population = run_radiotherapy_forecast(*simulate_cohort(51), patients=["P1"]).details
    volumes, doses = simulate_cohort(1, seed=1)
    volumes = volumes[:4]
    arrays = volumes["day"], volumes["volume (cm3)"], doses["day"]
    seconds = best_time(lambda: forecast_patient(population, *arrays), 20)
    yield Row("one new patient from arrays, warm", f"{1e3 * seconds:.0f} ms", "under 1 s")
    seconds = best_time(
        lambda: run_radiotherapy_forecast(volumes, doses, population=population), 20
    )
    yield Row("the same from two tables, with their checks", f"{1e3 * seconds:.0f} ms")
