"""Learn to annotate images from image-level terms, and see which region earned each term.

``__init__.pyi`` lists the public names. Each is imported on first use, so ``import torchmil`` is quick.
"""

import warnings

import lazy_loader

from torchmil.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# gpytorch's linear_operator sets this off on import; no user of ours can act on it.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
