"""Drawn findings of kinds that the real sets lack. Each function gives a picture and its finding's mask."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from torchmil.demo import paint_tissue

Drawn = tuple[np.ndarray, np.ndarray]
_SIDE = 128
_PINK, _PURPLE = (225, 160, 200), (105, 60, 145)


def _disc(radius: float, rng: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:_SIDE, :_SIDE] / _SIDE - rng.uniform(0.35, 0.65, (2, 1, 1))
    return np.hypot(y, x) < radius


def discs(has_finding: bool, rng: np.random.Generator) -> Drawn:
    """A lesion of one colour on a plain background."""
    disc = _disc(has_finding * rng.uniform(0.1, 0.3), rng)
    noise = rng.integers(-9, 10, (_SIDE, _SIDE, 3))
    return (np.where(disc[..., None], _PURPLE, _PINK) + noise).astype(np.uint8), disc


def nuclei(has_finding: bool, rng: np.random.Generator) -> Drawn:
    """A broad lesion that differs from the tissue around it only by its scattered nuclei."""
    disc = _disc(has_finding * rng.uniform(0.4, 0.7), rng)
    crowded, sparse = (paint_tissue(each, rng, _SIDE) for each in (True, False))
    return np.where(disc[..., None], crowded, sparse), disc


def cracks(has_finding: bool, rng: np.random.Generator) -> Drawn:
    """A thin line that starts at a pit, on a grainy surface."""
    picture = Image.new("1", (_SIDE, _SIDE))
    if has_finding:
        angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.25, 10).cumsum()
        points = rng.uniform(40, 88, 2) + 7 * np.c_[np.cos(angles), np.sin(angles)].cumsum(0)
        draw = ImageDraw.Draw(picture)
        draw.line(points.ravel().tolist(), 1, 3)
        draw.ellipse([*(points[0] - 6), *(points[0] + 6)], 1)
    crack = np.asarray(picture)
    grey = 150 + 60 * ndimage.gaussian_filter(rng.normal(size=crack.shape), 1.5) - 35 * crack
    return grey.clip(0, 255).astype(np.uint8), crack


def scratches(has_finding: bool, rng: np.random.Generator) -> Drawn:
    """A faint line of two pixels across a long, streaky strip."""
    picture = Image.new("1", (_SIDE, 320))
    if has_finding:
        angles = rng.normal(0, 0.3) + rng.normal(0, 0.2, rng.integers(6, 14)).cumsum()
        points = rng.uniform((5, 40), (40, 280)) + 6 * np.c_[np.cos(angles), np.sin(angles)].cumsum(0)
        ImageDraw.Draw(picture).line(points.ravel().tolist(), 1, 2)
    line = np.asarray(picture)
    grain = 25 * ndimage.gaussian_filter(rng.normal(size=line.shape), 1)
    streaks = 150 * ndimage.gaussian_filter(rng.normal(size=line.shape), (12, 4))
    depth = rng.uniform(25, 45) * ndimage.gaussian_filter(line.astype(float), 0.6)
    grey = rng.uniform(130, 180) + grain + streaks - depth
    return grey.clip(0, 255).astype(np.uint8), ndimage.binary_dilation(line)


DRAWN = {each.__name__: each for each in (discs, nuclei, cracks, scratches)}
