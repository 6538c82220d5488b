"""The head's examples: whole images, or single tiles of slides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.annotator.maps.cells import OWN, CellEncoder
from torchmil.annotator.maps.head import Examples
from torchmil.annotator.maps.mask_model import (
    MaskSettings,
    as_background,
    backbone_maps,
    filled_cells,
    paint,
)
from torchmil.annotator.maps.slide_grid import TILE_SIDE, reopened, tile_extent
from torchmil.core.bags import Bags
from torchmil.core.devices import to_numpy, upload
from torchmil.core.layouts import RegionMap, Tiles
from torchmil.core.padding import padded_array
from torchmil.extraction.filters import cell_grid
from torchmil.extraction.views import Pictures, View
from torchmil.io.outlines.drawn import Box, Drawn
from torchmil.kernels.distances import squared_distance

# One training input as the masks learn from it: its instances, its terms and its outlines.

_SAMPLES = 8  # along a tile's side, at which outlines are looked up


class Case(NamedTuple):
    """The K columns are the terms, and then none.

    Attributes:
        bag: one bag, of regions or tiles.
        view: where those lie.
        scores: ``(instances, K - 1)`` from the learner.
        allowed, required: ``(K - 1,)`` booleans: the terms that it may show, and those that it must.
        drawn: its outlines, if it has any.
        outlined: ``(instances, K)``: the columns' shares of an outlined instance, and zeros for the others.
    """

    bag: Bags
    view: View
    scores: Tensor
    allowed: np.ndarray
    required: np.ndarray
    drawn: Drawn | None
    outlined: np.ndarray


def make_case(bag: Bags, view: View, scores: Tensor, labels: np.ndarray, drawn: Drawn | None) -> Case:
    """``labels`` are 1, 0, or NaN for unknown. Where an outline contradicts them, the outline counts."""
    outlined = np.zeros((len(scores), len(labels) + 1), np.float32)
    allowed = labels != 0
    if drawn is not None:
        outlined = _outlined_instances(drawn, view.layout, len(labels) + 1)
        allowed[[column for column in drawn.columns if column < len(labels)]] = True
    return Case(bag, view, scores, allowed, labels == 1, drawn, outlined)


def thinned(case: Case, most: int, rng: np.random.Generator) -> Case:
    """Some of a slide's tiles: the outlined ones first, then as many that score highest as at random.

    A random few alone would miss a small lesion.
    """
    tiles = case.view.layout
    if not isinstance(tiles, Tiles):
        return case
    shuffled = rng.permutation(len(tiles.coords))
    best = case.scores.argsort(dim=0, descending=True, stable=True).cpu().numpy()
    best = best[:, case.required] if case.required.any() else best
    chosen = [best.ravel()[: most // 2], shuffled[: most - most // 2]] if len(shuffled) > most else [shuffled]
    chosen += [shuffled[marks[shuffled] > 0][: 2 * most] for marks in case.outlined.T]
    rows = np.unique(np.concatenate(chosen))
    kept = replace(tiles, coords=tiles.coords[rows], extent=tile_extent(tiles), tissue=None, ink=None)
    return case._replace(
        bag=Bags.from_packed(case.bag.read_rows(rows), [len(rows)]),
        view=View(kept),
        scores=case.scores[torch.from_numpy(rows)],
        outlined=case.outlined[rows],
    )


def _count_labels(labels: np.ndarray, owners: np.ndarray, count: int, columns: int) -> np.ndarray:
    """``(count, columns)``: how many of each owner's pixels have each label. Other labels are unknown."""
    known = (labels >= 0) & (labels < columns)
    pairs = owners[known].astype(np.int64) * columns + labels[known]
    return np.bincount(pairs, minlength=count * columns).reshape(count, columns)


def _outlined_instances(drawn: Drawn, layout: RegionMap | Tiles | None, columns: int) -> np.ndarray:
    if isinstance(layout, RegionMap):
        ids = layout.ids.numpy()
        size = layout.size[1], layout.size[0]
        drawn.check_fit(size)
        areas = np.bincount(ids.ravel())
        covered = _count_labels(drawn.draw((0, 0, *size), ids.shape, size), ids, len(areas), columns)
        covered = covered / areas[:, None].clip(1)
    else:
        assert layout is not None
        covered = _covered_tiles(drawn, layout, columns)
    # An instance that a border only grazes stays unknown. A scribble covers little of all its instances.
    typical = np.array([np.median(shares[shares > 0]) if shares.any() else 1 for shares in covered.T])
    shares = covered / covered.sum(1, keepdims=True).clip(1e-9)
    return (shares * (covered >= typical / 2).any(1, keepdims=True)).astype(np.float32)


def _covered_tiles(drawn: Drawn, tiles: Tiles, columns: int) -> np.ndarray:
    extent = tile_extent(tiles)
    size = drawn.slide_size(tiles)
    labels = np.stack([drawn.draw((x, y, extent, extent), (_SAMPLES,) * 2, size) for x, y in tiles.coords])
    owners = np.broadcast_to(np.arange(len(labels))[:, None, None], labels.shape)
    return _count_labels(labels, owners, len(labels), columns) / _SAMPLES**2


# From the cases to the cells that teach.

_MOST_TILES = 768
_SAMPLED_PICTURES = 96  # that the encoder is fitted on
_STAIN_SPREAD = 0.11  # of the logarithm of each channel's power
_HEALTHY_CELLS = 768
_USUAL = 0.996  # of the healthy cells
_NOVEL = 1.5  # times their distance
_POINTS = 1024  # of each picture's outlines
_POINTS_PER_SIDE = 4  # of a cell


class Shown(NamedTuple):
    """One picture, and what is known of its cells.

    Attributes:
        case: the position of its input among the cases.
        picture: a batch of one, on the host.
        used: ``(rows, columns)`` booleans: the cells that teach.
        teacher: ``(K, rows, columns)`` from its regions or its tile.
        marks: its outlines' labels on a finer grid, as `Drawn` gives them; or None.
    """

    case: int
    picture: Pictures
    used: Tensor
    teacher: Tensor
    marks: np.ndarray | None


def shown_images(cases: Sequence[Case], labels: Sequence[Tensor], settings: MaskSettings) -> Iterator[Shown]:
    """Each image that is at hand. ``labels`` are its regions'."""
    for i, (case, of_regions) in enumerate(zip(cases, labels)):
        view = case.view
        if isinstance(view.layout, RegionMap) and view.picture is not None:
            maps = {name: each[None] for name, each in (view.cells or {}).items()}  # not copied
            picture = Pictures(view.padded_pixels()[None], torch.tensor([view.extent], device="cpu"), maps)
            used = filled_cells(picture, settings)[0]
            grid = used.shape[0], used.shape[1]
            teacher = paint(of_regions[None].cpu(), view.padded_regions()[None], grid)[0]
            size = view.layout.size[1], view.layout.size[0]
            marks = _marks(case.drawn, (0, 0, *size), size, used, view.covered)
            yield Shown(i, picture, used, teacher, marks)


def shown_tiles(cases: Sequence[Case], labels: Sequence[Tensor], rng: np.random.Generator) -> Iterator[Shown]:
    """A sample of the slides' tiles, with more from outlined slides. Each is shown with its surroundings."""
    rows, _ = cell_grid((2 * TILE_SIDE,) * 2, 1)
    used = torch.zeros(rows, rows, dtype=torch.bool, device="cpu")
    used[rows // 4 : -rows // 4, rows // 4 : -rows // 4] = True
    extents = torch.full((1, 2), 2 * TILE_SIDE, device="cpu")
    quotas = np.array([1 if case.drawn is None else 4 for case in cases])
    quotas = -(-_MOST_TILES * quotas // quotas.sum())
    for i, (case, of_tiles, quota) in enumerate(zip(cases, labels, quotas)):
        tiles = case.view.layout
        assert isinstance(tiles, Tiles) and tiles.extent
        of_tiles = of_tiles.cpu()
        # The tiles of a small lesion would hardly ever be drawn at random.
        telling = np.maximum(case.outlined.any(1), 1 - of_tiles[:, -1].numpy())
        with reopened(tiles) as slide:
            for row in np.argsort(rng.random(len(of_tiles)) - 0.5 * telling)[: 0 if slide is None else quota]:
                assert slide is not None
                left, top = (tiles.coords[row] - tiles.extent / 2).tolist()
                box = left, top, 2 * tiles.extent, 2 * tiles.extent
                pixels = torch.tensor(slide.view(box, (2 * TILE_SIDE,) * 2), device="cpu").permute(2, 0, 1)
                teacher = of_tiles[row, :, None, None].expand(-1, rows, rows)
                marks = _marks(case.drawn, box, slide.size, used)
                yield Shown(i, Pictures(pixels[None], extents, {}), used, teacher, marks)


def _marks(
    drawn: Drawn | None, box: Box, size: tuple[int, int], cells: Tensor, covered: Sequence[float] = (1, 1)
) -> np.ndarray | None:
    """The ``box`` has ``covered`` those shares of the cells' rows and columns. The others are padding."""
    if drawn is None:
        return None
    shape = [_POINTS_PER_SIDE * side for side in cells.shape]
    own = tuple(round(side * share) for side, share in zip(shape, covered))
    return padded_array(drawn.draw(box, own, size), shape)


def fit_encoder(shown: Sequence[Shown], settings: MaskSettings, device: torch.device) -> CellEncoder:
    some = [each.picture for each in shown[:: -(-len(shown) // _SAMPLED_PICTURES)]]
    pictures = [(each.pixels.to(device), backbone_maps(each.maps, settings)) for each in some]
    return CellEncoder.fit(pictures, settings.zoom)


def make_examples(
    shown: Sequence[Shown],
    labels: np.ndarray,
    allowed: np.ndarray,
    folds: np.ndarray,
    teaches: bool,
    settings: MaskSettings,
    encoder: CellEncoder,
    rng: np.random.Generator,
) -> Examples:
    """``labels``, ``allowed`` and ``folds`` are as in `Examples`, but have a row for each case."""
    device = encoder.axes.device
    (drawing,) = rng.spawn(1)  # so that outlines change nothing else that is drawn at random
    sizes = np.array([int(each.used.sum()) for each in shown])
    cells = encoder.axes.new_empty(1 + teaches, sizes.sum(), len(encoder.axes), dtype=torch.float16)
    outlined = [cells[0, :0]]
    outlined_allowed = [allowed[:0]]
    for each, kept in zip(shown, cells.split(sizes.tolist(), 1)):
        pixels = each.picture.pixels.to(device)
        backbone = backbone_maps(each.picture.maps, settings)
        copies = [encoder(pixels, backbone, settings.zoom)]
        if teaches:  # also mirrored along the diagonal, and in another stain
            mirrored = _restained(pixels, rng).mT.contiguous()
            copies.append(encoder(mirrored, [maps.mT for maps in backbone], settings.zoom).transpose(1, 2))
        whole = torch.cat(copies).flatten(1, 2)
        kept.copy_(whole[:, upload(each.used.flatten().nonzero()[:, 0], device)])
        if each.marks is not None:
            rows, columns = _outlined_points(each.marks, allowed[each.case], settings.healthy, drawing)
            shown_copies = drawing.integers(len(whole), size=len(rows))
            outlined.append(whole[upload(shown_copies, device), upload(rows, device)].half())
            outlined_allowed.append(columns)
    teacher = (
        [each.teacher[:, each.used].T.half() for each in shown]
        if teaches
        else [torch.zeros(0, allowed.shape[1], device="cpu")]
    )
    cases = [each.case for each in shown]
    examples = Examples(
        cells,
        sizes,
        upload(labels[cases], device),
        upload(allowed[cases], device),
        folds[cases],
        as_background(torch.cat(teacher), settings.healthy, 1).to(device),
        cells.new_zeros(0),
        torch.cat(outlined),
        upload(np.concatenate(outlined_allowed), device),
        sum(len(each) > 0 for each in outlined),
    )
    return examples._replace(novelty=novelty(examples, cells[0, :0], rng))


def novelty(examples: Examples, also_healthy: Tensor, rng: np.random.Generator) -> Tensor:
    """For each of the examples' cells, the logarithm of the squared distance to the nearest healthy one.

    It is shifted so that hardly any healthy cell is above zero. Only a cell's own look counts. If there is no
    background, any cell serves as a healthy one.
    """
    cells = examples.cells[0, :, :OWN].split(examples.sizes.tolist())
    is_termless = to_numpy((examples.labels[:, -1] == 0) & examples.allowed[:, -1].all())
    healthy = np.flatnonzero(is_termless) if is_termless.any() else np.arange(len(cells))
    known = torch.stack([cells[i][rng.integers(len(cells[i]))] for i in rng.choice(healthy, _HEALTHY_CELLS)])
    factor = 1 / known.float().std(0).clamp_min(1e-2)
    known = torch.cat([known, also_healthy[:: 1 + len(also_healthy) // _HEALTHY_CELLS, :OWN]]) * factor
    distances = [squared_distance(each * factor, known).amin(1) for each in cells]
    sample = torch.cat([distances[i] for i in healthy])
    limit = _NOVEL**2 * sample[:: 1 + len(sample) // 100_000].quantile(_USUAL).clamp_min(1e-4)
    return (torch.cat(distances) / limit).clamp_min(1e-4).log()


def _restained(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Each channel raised to a random power, as a stronger or weaker stain would. White stays white."""
    powers = np.exp(_STAIN_SPREAD * (rng.normal(size=(3, 1, 1)) + rng.normal()), dtype=np.float32)
    shares = (pixels.float() / 255).clamp_min(1e-3).log_().mul_(upload(powers, pixels.device)).exp_()
    return shares.mul_(255).round_().to(torch.uint8)


def _outlined_points(
    marks: np.ndarray, allowed: np.ndarray, healthy: int | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The cells under some points, and the ``(points, K)`` columns that the outlines allow there.

    An unmarked point shows none of what is marked elsewhere in the picture. That may be wrong beside a
    scribble, so the points of a small mark are drawn far more often than their area would have it.
    """
    count = len(allowed)
    columns = np.eye(count + 1, count, dtype=bool)  # the last row is for the unmarked
    if healthy is not None:
        columns[healthy] = columns[count - 1]
    kinds = np.where(marks < 0, count, np.where(marks < count, marks, count + 1)).ravel()
    areas = np.bincount(kinds, minlength=count + 2)
    columns[-1] = allowed & ~columns[:count][areas[:count] > 0].any(0)
    teaches = np.append(columns.any(1), False) & (areas > 0) & (areas[:count].sum() > 0)
    chances = (teaches / np.sqrt(areas.clip(1)))[kinds]
    if not chances.any():
        return kinds[:0], columns[:0]
    points = rng.choice(len(kinds), _POINTS, p=chances / chances.sum())
    y, x = np.divmod(points, marks.shape[1])
    return y // _POINTS_PER_SIDE * (marks.shape[1] // _POINTS_PER_SIDE) + x // _POINTS_PER_SIDE, columns[
        kinds[points]
    ]
