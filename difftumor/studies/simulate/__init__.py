"""A forward run of any model in the library, from a configuration."""

from difftumor.studies.simulate.analysis import run_simulate

__all__ = ["run_simulate"]
