"""Forecasts of a tumor's outline and size, from a series of 2-D or 3-D images."""

from difftumor.studies.forecast.analysis import run_forecast

__all__ = ["run_forecast"]
