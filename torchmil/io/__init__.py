"""Readers for images, label tables and bag files."""

from torchmil.io.bag_files import read_bags
from torchmil.io.folders import find_images
from torchmil.io.images import read_image
from torchmil.io.labels import Labels, read_labels

__all__ = ["Labels", "find_images", "read_bags", "read_image", "read_labels"]
