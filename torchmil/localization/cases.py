"""One training input as the masks learn from it: its instances, its terms and its outlines."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.bags import Bags
from torchmil.bags.layouts import RegionMap, Tiles
from torchmil.extraction import View
from torchmil.localization.drawn import Drawn
from torchmil.localization.slide_grid import tile_extent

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
