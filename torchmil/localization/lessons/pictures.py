"""The head's examples: whole images, or single tiles of slides."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchmil.bags.layouts import RegionMap, Tiles, enlarge
from torchmil.localization.drawn import Box, Drawn
from torchmil.localization.head.examples import Examples
from torchmil.localization.head.network import CELL
from torchmil.localization.lessons.cases import Case, as_shares, count_labels
from torchmil.localization.mask_model import MaskModel, paint, resized
from torchmil.localization.slide_maps import reopened
from torchmil.localization.tile_map import TILE_SIDE

_MOST_TILES = 1024


def image_examples(
    model: MaskModel, cases: Sequence[Case], labels: Sequence[Tensor], allowed: Tensor
) -> Examples:
    """One example for each image. ``labels`` are its regions', and ``allowed`` is ``(images, K)``."""
    examples = []
    for case, of_regions, columns in zip(cases, labels, allowed):
        layout = case.view.layout
        assert isinstance(layout, RegionMap) and case.view.picture is not None
        grid = model.settings.grid(*layout.ids.shape)
        size = layout.size[1], layout.size[0]
        example = Examples(
            resized(case.view.picture.pixels(), CELL * grid[0], CELL * grid[1]),
            model.maps(case.view.cells, grid).half(),
            columns[:, None, None].expand(-1, *grid).bool(),
            paint(of_regions, layout.ids, grid).half(),
            _cell_outlines(case.drawn, (0, 0, *size), size, grid, len(columns)),
            torch.from_numpy(np.append(case.required, False)).float(),
        )
        examples.append(example if grid[0] <= grid[1] else _transposed(example))
    return _stacked(examples, model.device)


def tile_examples(
    model: MaskModel,
    cases: Sequence[Case],
    labels: Sequence[Tensor],
    allowed: Tensor,
    rng: np.random.Generator,
) -> Examples | None:
    """A sample of the slides' tiles, with more from outlined slides. None if no slide can be opened."""
    grid = (TILE_SIDE // CELL,) * 2
    quotas = np.array([1 if case.drawn is None else 4 for case in cases])
    quotas = -(-_MOST_TILES * quotas // quotas.sum())
    examples = []
    for case, of_tiles, columns, quota in zip(cases, labels, allowed, quotas):
        tiles = case.view.layout
        assert isinstance(tiles, Tiles) and tiles.extent
        with reopened(tiles) as slide:
            if slide is None:
                continue
            for row in np.argsort(rng.random(len(of_tiles)) - 0.5 * case.outlined.any(1))[:quota]:
                x, y = tiles.coords[row].tolist()
                box = x, y, tiles.extent, tiles.extent
                example = Examples(
                    torch.tensor(slide.view(box, (TILE_SIDE, TILE_SIDE)), device="cpu").permute(2, 0, 1),
                    model.maps(None, grid).half(),
                    columns[:, None, None].expand(-1, *grid).bool(),
                    of_tiles[row, :, None, None].expand(-1, *grid).half(),
                    _cell_outlines(case.drawn, box, slide.size, grid, len(columns)),
                    torch.zeros_like(columns),
                )
                examples.append(example)
    return _stacked(examples, model.device) if examples else None


def _cell_outlines(
    drawn: Drawn | None, box: Box, size: tuple[int, int], grid: tuple[int, int], columns: int
) -> Tensor:
    """``(columns, *grid)`` shares. One pixel of a scribble labels its whole cell."""
    if drawn is None:
        return torch.zeros(columns, *grid, dtype=torch.float16, device="cpu")
    count = grid[0] * grid[1]
    labels = drawn.draw(box, (CELL * grid[0], CELL * grid[1]), size)
    owners = enlarge(torch.arange(count, device="cpu").view(grid), *labels.shape).numpy()
    shares = as_shares(count_labels(labels, owners, count, columns))
    return torch.from_numpy(shares).T.unflatten(1, grid).half()


def _transposed(example: Examples) -> Examples:
    return Examples._make([*(grid.mT for grid in example.grids), example.required])


def _stacked(examples: Sequence[Examples], device: torch.device) -> Examples:
    """Examples of the usual size, or of the size that the outlined ones need, on the device."""
    shapes = np.array([example.allowed.shape[1:] for example in examples])
    outlined = [bool(example.outlines.any()) for example in examples]
    usual = np.quantile(shapes, 0.75, axis=0, method="higher")
    rows, columns = np.vstack([usual, shapes[outlined]]).max(0).tolist()
    fitted = [_repeated(example, rows, columns) for example in examples]
    return Examples._make(torch.stack(members).to(device) for members in zip(*fitted))


def _repeated(example: Examples, rows: int, columns: int) -> Examples:
    """An example at another size and the same scale: a small one repeats, and a large one is cut."""
    height, width = example.allowed.shape[1:]
    if (height, width) == (rows, columns):
        return example
    grids = []
    for grid in example.grids:
        pixels = grid.shape[1] // height
        grids.append(
            grid.tile(-(-rows // height), -(-columns // width))[:, : pixels * rows, : pixels * columns]
        )
    return Examples._make([*grids, example.required * (height <= rows and width <= columns)])
