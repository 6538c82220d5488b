"""A slide's one map of scores, as a `MaskModel` gives it."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from torchmil.bags.layouts import Tiles
from torchmil.localization.head.network import CELL, MULTIPLE
from torchmil.localization.labelling import best_terms
from torchmil.localization.mask_model import MaskModel, resized
from torchmil.localization.slide_maps import CellGrid, SlideMap, reopened, rounded, spread_tiles, tile_extent
from torchmil.runtime import full_precision
from torchmil.slides.slide import Slide

TILE_SIDE = 64  # pixels at which the head sees a tile
_BLOCK = 512  # pixels along the side of what the head takes at once
_MARGIN = 32  # pixels around a block, which are as far as the head sees


@dataclass(frozen=True, eq=False)
class TileMapper:
    """Makes a slide's map when it is called. A cell goes to its highest score, as in an image.

    Attributes:
        prior: ``(tiles, K)`` from the model.
        earned: the columns of the slide's terms.
    """

    model: MaskModel
    prior: np.ndarray
    earned: list[int]

    def __call__(self, tiles: Tiles) -> SlideMap:
        """If the slide's pixels are at hand, the head lets the borders follow the tissue inside a tile."""
        grid, tissue, scores = spread_tiles(tiles, self.prior)
        scores = np.stack([rounded(plane, tiles, grid) for plane in scores])
        scores *= tissue / np.maximum(scores.sum(0), 1e-9)
        if self.model.network is not None:
            with reopened(tiles) as slide:
                if slide is not None:
                    self._join_head(scores, tissue, slide, grid, tile_extent(tiles))
        others = np.delete(scores, self.earned, 0).max(0)
        labels = best_terms(((column, scores[column]) for column in self.earned), others)
        return SlideMap(grid, scores[:-1], labels, tissue, tiles)

    @full_precision
    @torch.no_grad()
    def _join_head(
        self, scores: np.ndarray, tissue: np.ndarray, slide: Slide, grid: CellGrid, extent: float
    ) -> None:
        """Change the scores in place, one block of tissue at a time."""
        pixels_per_cell = grid.cell * TILE_SIDE / extent
        step = max(1, round(_BLOCK / pixels_per_cell))
        margin = int(np.ceil(_MARGIN / pixels_per_cell))
        for top, left in product(*(range(0, cells, step) for cells in grid.shape)):
            block = np.s_[top : top + step, left : left + step]
            if not tissue[block].any():
                continue
            around = tuple(
                slice(max(0, part.start - margin), min(cells, part.stop + margin))
                for part, cells in zip(block, grid.shape)
            )
            logits = self._logits(slide, around, grid.cell, pixels_per_cell)
            logits = logits[:, top - around[0].start :, left - around[1].start :][:, :step, :step]
            prior = torch.tensor(scores[:, *block], dtype=torch.float32, device=logits.device)
            scores[:, *block] = self.model.join(prior, logits).cpu().numpy() * tissue[block]

    def _logits(
        self, slide: Slide, cells: tuple[slice, ...], cell: float, pixels_per_cell: float
    ) -> torch.Tensor:
        """The head's logits for some rows and columns of the map's cells."""
        top, left = (part.start for part in cells)
        rows, columns = (part.stop - part.start for part in cells)
        height, width = (MULTIPLE * max(1, round(n * pixels_per_cell / MULTIPLE)) for n in (rows, columns))
        picture = slide.view((left * cell, top * cell, columns * cell, rows * cell), (width, height))
        pixels = torch.tensor(picture, device="cpu").permute(2, 0, 1)
        logits = self.model.logits(pixels, self.model.maps(None, (height // CELL, width // CELL)))
        return resized(logits, rows, columns)
