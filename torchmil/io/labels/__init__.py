"""Tables of images and their terms."""

from torchmil.io.labels.cells import term_key
from torchmil.io.labels.labels import Labels
from torchmil.io.labels.reading import add_slide_columns, read_columns, read_labels, read_slides

__all__ = ["Labels", "add_slide_columns", "read_columns", "read_labels", "read_slides", "term_key"]
