"""The public names for arranging inputs. The code is in `torchmil.sources`."""

from torchmil.sources import Images, bag_by, skip_missing
from torchmil.sources import Source as Inputs
from torchmil.sources import as_source as as_inputs
from torchmil.sources import open_paths as open_inputs

__all__ = ["Images", "Inputs", "as_inputs", "bag_by", "open_inputs", "skip_missing"]
