"""Images to regions."""

from torchmil.registry import Registry

SEGMENTERS = Registry(__name__, ["ncut", "jseg"])
