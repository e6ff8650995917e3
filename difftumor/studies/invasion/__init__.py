"""How fast cells spread, from density profiles (Xiao, Thomas and Chaplain, 2021)."""

from difftumor.studies.invasion.analysis import run_invasion

__all__ = ["run_invasion"]
