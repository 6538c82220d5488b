"""From a head's log-odds to the outline of a finding: its seeds, how they spread, and where they are cut."""

import torch
from torch import Tensor

from torchmil.annotator.maps.edges import contrast, fill_gaps, highest, inwardness, lowest, spread_by_walk
from torchmil.core.devices import constant, may_hold

_TEMPERATURE = 2.0  # of a finding's log-odds, so that its doubtful parts spread too
_HIGHEST_FLOOR = 0.5
# Shares of a map's highest value, at which a finding may be cut.
_SPREAD_LEVELS = (0.2, 0.28, 0.36, 0.44, 0.52, 0.6, 0.7)
_PEAK_LEVELS = (0.2, 0.35, 0.5)
_PEAK_POWER = 3
_FAINTEST = 0.1  # a map with less contrast than this outlines nothing


def outline_findings(
    logits: Tensor,
    small: Tensor,
    blank: Tensor,
    padding: Tensor,
    found: Tensor,
    confidence: Tensor,
    scattered: bool,
    tightness: float,
) -> Tensor:
    """``(B, K, h, w)`` scores, in which a term wins inside its outline and none outside.

    Args:
        logits, small: ``(B, K, h, w)``, and the pictures on that grid.
        blank, padding: ``(B, 1, h, w)`` booleans: the places where no finding starts.
        found: ``(B, K - 1, 1, 1)`` booleans: the terms to outline.
        confidence: ``(B, 1, 1, 1)``, that a picture has any finding.
        scattered, tightness: as in `MaskSettings`.
    """
    odds = logits[:, :-1].logsumexp(1, keepdim=True) - logits[:, -1:]
    # The head has not learned what padding looks like, so that counts as the least likely place.
    odds = odds.where(~padding, odds.amin((2, 3), keepdim=True))
    seeds = _seeds(odds, confidence) * ~blank
    is_outlined = found & (highest(seeds) > _FAINTEST)
    shares = logits[:, :-1].masked_fill(~found, -1e4).softmax(1) * is_outlined
    if not may_hold(is_outlined):
        return _cut_at(shares, highest(seeds))
    if scattered:
        areas = fill_gaps(shares * seeds)
        return _cut_at(areas, highest(areas.sum(1, keepdim=True)) / 2)
    # Cells at the border look odd, and the walk piles up there, so a corner would outshine a lesion.
    shares = shares * inwardness(padding)
    spread = spread_by_walk(shares * seeds, small)
    return _clearest_cut(spread, shares * _peaks(odds) * ~blank, small, tightness)


def _clearest_cut(spread: Tensor, peaks: Tensor, small: Tensor, tightness: float) -> Tensor:
    """All K columns, from the level of either of two maps of the terms whose mask stands out most.

    The walk has ``spread`` over all of a lesion, but it blurs a line, which the ``peaks`` follow closely.
    """
    spread_levels = tightness + (1 - tightness) * constant(_SPREAD_LEVELS, small, torch.float32)
    maps = [each / highest(each.sum(1, keepdim=True)).clamp_min(1e-12) for each in (spread, peaks)]
    levels = [spread_levels, constant(_PEAK_LEVELS, small, torch.float32)]
    masks = [each.sum(1, keepdim=True) > at[:, None, None] for each, at in zip(maps, levels)]
    best = contrast(torch.cat(masks, 1), small).argmax(1)[:, None, None, None]
    return _cut_at(maps[0].where(best < len(_SPREAD_LEVELS), maps[1]), torch.cat(levels)[best])


def _peaks(odds: Tensor) -> Tensor:
    """A power of how far the ``(B, 1, h, w)`` log-odds lie above their median."""
    return (odds - lowest(odds, 0.5)).relu() ** _PEAK_POWER


def _seeds(odds: Tensor, confidence: Tensor) -> Tensor:
    """How far each place stands out as having some term, from 0 to 1."""
    # A finding that is called lies somewhere, though another scanner may lower the whole map.
    odds = odds - highest(odds).clamp_max(0) * (confidence > 0.5)
    any_term = (odds / _TEMPERATURE).sigmoid()
    floor = lowest(any_term, 0.25).clamp_max(_HIGHEST_FLOOR)  # what all of the picture has
    return (any_term - floor).relu()


def _cut_at(terms: Tensor, level: Tensor) -> Tensor:
    """All K columns, in which the best term wins where the sum of the ``terms`` is above the ``level``."""
    inside = (terms.sum(1, keepdim=True) / (2 * level).clamp_min(1e-12)).clamp_max(1)
    return torch.cat([terms / terms.amax(1, keepdim=True).clamp_min(1e-12) * inside, 1 - inside], 1)
