"""Whatever is to be fitted or annotated, as a `Source` that gives bags. Each kind of input is one file."""

from torchmil.sources.base import Source
from torchmil.sources.images import Images
from torchmil.sources.labelled import Labelled
from torchmil.sources.opening import as_source, open_paths, skip_missing
from torchmil.sources.patients import Patients, bag_by

__all__ = ["Images", "Labelled", "Patients", "Source", "as_source", "bag_by", "open_paths", "skip_missing"]
