"""A slide's levels, read through OpenSlide or held in memory."""

from pathlib import Path

import numpy as np
from PIL import Image

from torchmil.errors import InputError, import_extra
from torchmil.io.images.reading import read_whole
from torchmil.slides.pyramid import Pyramid


class OpenSlidePyramid(Pyramid):
    """The scanners' own formats."""

    def __init__(self, path: Path) -> None:
        openslide = import_extra("openslide", "slides", "reading this slide")
        if openslide.OpenSlide.detect_format(path) is None:
            raise InputError(
                "damaged, incomplete, or of a format that OpenSlide does not read; export it as OME-TIFF"
            )
        self._slide = openslide.OpenSlide(path)
        self.sizes, self.downsamples = list(self._slide.level_dimensions), list(self._slide.level_downsamples)
        across, down = (self._slide.properties.get(f"openslide.mpp-{axis}") for axis in "xy")
        self.resolution = (float(across), float(down or across)) if across else None
        box = [self._slide.properties.get(f"openslide.bounds-{key}") for key in ("x", "y", "width", "height")]
        if None not in box:
            self.bounds = int(box[0]), int(box[1]), int(box[2]), int(box[3])
        if self._slide.color_profile is not None:
            self.profile = self._slide.color_profile.tobytes()

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        corner = round(x * self.downsamples[level]), round(y * self.downsamples[level])
        picture = self._slide.read_region(corner, level, (width, height))
        canvas = Image.new("RGB", picture.size, "white")  # what was not scanned is transparent
        canvas.paste(picture, mask=picture)
        return np.asarray(canvas)

    def close(self) -> None:
        self._slide.close()


class FlatPyramid(Pyramid):
    """An ordinary image, decoded whole."""

    def __init__(
        self, path: Path, resolution: tuple[float, float] | None, profile: bytes | None, bits: int | None
    ) -> None:
        pixels, self.peak = read_whole(path, bits)
        self._pixels = pixels.permute(1, 2, 0).numpy()
        self.sizes, self.downsamples = [(self._pixels.shape[1], self._pixels.shape[0])], [1.0]
        self.resolution = resolution
        self.profile = profile

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        return np.ascontiguousarray(self._pixels[y : y + height, x : x + width])

    def close(self) -> None:
        pass
