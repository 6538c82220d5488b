"""Draw what a slide's tiles keep, and what they leave out."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from torchmil.bags.layouts import Tiles, enlarge

_KEPT = (0, 150, 70)
_DROPPED = (255, 90, 0)
_SMALLEST_DRAWN = 8  # pixels across a tile, below which a grid would hide the tissue


def tissue_picture(overview: np.ndarray, tiles: Tiles, kept: np.ndarray, dropped: np.ndarray) -> Image.Image:
    """The overview, with the ``kept`` tissue and its tiles in green, and the ``dropped`` in orange."""
    assert tiles.slide_size and tiles.extent
    height, width = overview.shape[:2]
    kept, dropped = (enlarge(torch.from_numpy(mask), height, width).numpy() for mask in (kept, dropped))
    pixels = np.where(dropped[..., None], (overview + np.array(_DROPPED)) // 2, overview).astype(np.uint8)
    pixels[kept & ~ndimage.minimum_filter(kept, 5)] = _KEPT
    picture = Image.fromarray(pixels)
    scale = width / tiles.slide_size[0]
    if tiles.extent * scale >= _SMALLEST_DRAWN:
        draw = ImageDraw.Draw(picture, "RGBA")
        for box in np.hstack([tiles.coords, tiles.coords + tiles.extent]) * scale:
            draw.rectangle(box.tolist(), outline=(*_KEPT, 130))
    return picture
