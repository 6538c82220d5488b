"""Join the stages: images to regions to bags to terms."""

from torchmil.annotator.estimator import Annotator, load

__all__ = ["Annotator", "load"]
