"""Whatever is to be fitted or annotated, as a `Inputs` that gives bags. Each kind of input is one file."""

from torchmil.sources.base import Inputs
from torchmil.sources.images import Images
from torchmil.sources.labelled import Labelled
from torchmil.sources.opening import as_inputs, open_paths, skip_missing
from torchmil.sources.patients import Patients, bag_by

__all__ = ["Images", "Inputs", "Labelled", "Patients", "as_inputs", "bag_by", "open_paths", "skip_missing"]
