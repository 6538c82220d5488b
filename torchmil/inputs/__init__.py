"""Whatever is to be fitted or annotated (images, bags, feature files, shards) behind one interface."""

from torchmil.inputs.base import Inputs
from torchmil.inputs.cohorts import bag_by, skip_missing
from torchmil.inputs.images import Images
from torchmil.inputs.opening import as_inputs, open_inputs

__all__ = ["Images", "Inputs", "as_inputs", "bag_by", "open_inputs", "skip_missing"]
