"""Differentiable tumor-growth simulation and Bayesian inference, on JAX."""

import lazy_loader

# The public names are listed in __init__.pyi, and load at first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
