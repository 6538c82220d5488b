"""Show what an extraction would keep of each slide, from its overview alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchmil.drawing.tissue import tissue_picture
from torchmil.errors import OnError, reporting
from torchmil.extraction.tile_laying import check_tiles, survey_tiles
from torchmil.io.images.pixels import encode
from torchmil.io.own_files import check_own, write_own
from torchmil.localization.outlines import outlines
from torchmil.report.file_names import overlay_names
from torchmil.sources.slides import Slides

_SIDE = 1600


class Preview(NamedTuple):
    """A slide's number of tiles, the tissue in them, and the share of likely tissue that they miss."""

    name: str
    tiles: int
    mm2: float
    dropped_share: float


def write_previews(slides: Slides, folder: Path, on_error: OnError) -> Iterator[Preview]:
    """Write a picture and the tissue's outlines for each slide. One without any tile gets its files too."""
    pictures = [folder / name for name in overlay_names(slides.names, ".jpg")]
    shapes = {
        position: folder / name
        for position, name in enumerate(overlay_names(slides.names, ".geojson"))
        if slides.tissue_file(position) is None
    }
    check_own([*pictures, *shapes.values()])
    for position, name in enumerate(slides.names):
        with reporting(position, on_error), slides.open(position) as slide:
            tiles, coverage = survey_tiles(slide, slides.tiling)
            picture = tissue_picture(slide.overview(_SIDE), tiles, coverage.kept, coverage.dropped)
            write_own(pictures[position], encode(picture, "JPEG", quality=85))
            tissue = slide.tissue(slides.tiling).mask
            across, down = np.divide(slide.size, tissue.shape[::-1]).tolist()
            found = outlines(np.where(tissue, 0, -1), ["Tissue"], (across, down), slide.geometry)
            if position in shapes:
                write_own(shapes[position], json.dumps(found).encode())
            mm2 = slide.geometry.mm2(coverage.kept.sum() * across * down)
            yield Preview(name, len(tiles.coords), float(mm2 or 0), coverage.dropped_share)
            check_tiles(slide, slides.tiling, tiles, coverage)
