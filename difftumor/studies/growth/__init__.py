"""Population models of tumor size over time, fitted, compared and back-tested."""

from difftumor.studies.growth.analysis import run_growth

__all__ = ["run_growth"]
