"""Layers and likelihoods for your own training loop."""

import warnings

import lazy_loader

# Lazy, so that the pooling layers do not wait for gpytorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# gpytorch's linear_operator sets this off on import; no user of ours can act on it.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
