"""Which glioma model is the simplest that predicts a series of images (Lima et al., 2016)."""

from difftumor.studies.opal.analysis import run_opal

__all__ = ["run_opal"]
