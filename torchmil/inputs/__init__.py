"""The public names for arranging inputs."""

from torchmil.sources.opening import skip_missing, with_slides
from torchmil.sources.patients import bag_by

__all__ = ["bag_by", "skip_missing", "with_slides"]
