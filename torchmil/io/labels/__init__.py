"""Tables of images and their terms."""

from torchmil.io.labels.labels import Labels, read_labels

__all__ = ["Labels", "read_labels"]
