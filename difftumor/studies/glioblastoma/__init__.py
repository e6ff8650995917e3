"""Glioblastoma MRI to sub-regions, features, unseen extent and regression (Das et al., 2023)."""

import lazy_loader

# Each step needs other heavy libraries, so each loads at first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
