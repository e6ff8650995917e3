"""Model, Problem, Fit and noise, and below them batching, the runtime and checkpoints."""

import lazy_loader

# `difftumor.noise` is looked up as an attribute of this package.
__getattr__ = lazy_loader.attach(__name__, ["noise"])[0]
