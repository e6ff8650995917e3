"""What each treatment did in a xenograft study (Zhao et al., 2011)."""

from difftumor.studies.xenograft.run import run_xenograft

__all__ = ["run_xenograft"]
