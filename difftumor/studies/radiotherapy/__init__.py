"""Forecasts of a patient's response during radiotherapy, after Tariq et al. (2016)."""

from difftumor.studies.radiotherapy.backtest import run_radiotherapy_backtest
from difftumor.studies.radiotherapy.fit import run_radiotherapy_fit
from difftumor.studies.radiotherapy.forecast import forecast_patient, run_radiotherapy_forecast
from difftumor.studies.radiotherapy.plan import run_radiotherapy_plan
from difftumor.studies.radiotherapy.population import Population
from difftumor.studies.radiotherapy.storage import load_population, save_population

__all__ = [
    "Population",
    "forecast_patient",
    "load_population",
    "run_radiotherapy_backtest",
    "run_radiotherapy_fit",
    "run_radiotherapy_forecast",
    "run_radiotherapy_plan",
    "save_population",
]
