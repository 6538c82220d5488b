"""Readers for images, label tables and bag files."""

from torchmil.io.bags.reading import open_bags, read_bags
from torchmil.io.files import atomic_path, check_writable
from torchmil.io.folders import find_images
from torchmil.io.images.reading import read_image
from torchmil.io.labels import Labels, read_labels, read_slides
from torchmil.io.slides.opening import open_slide

__all__ = [
    "Labels",
    "atomic_path",
    "check_writable",
    "find_images",
    "open_bags",
    "open_slide",
    "read_bags",
    "read_image",
    "read_labels",
    "read_slides",
]
