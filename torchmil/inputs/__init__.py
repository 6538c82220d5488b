"""The public names for arranging inputs."""

from torchmil.inputs.opening import skip_missing, with_slides
from torchmil.inputs.patients import bag_by

__all__ = ["bag_by", "skip_missing", "with_slides"]
