"""Images to regions."""

from torchmil.core.registry import Registry

SEGMENTERS = Registry(__name__, ["ncut", "jseg"])
