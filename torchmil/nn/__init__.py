"""Layers and likelihoods for your own training loop."""

import lazy_loader

# Lazy, so that the pooling layers do not wait for gpytorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
