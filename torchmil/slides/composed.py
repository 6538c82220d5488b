"""Composed slides: pieces of pictures laid on glass, with outlines that are known."""

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

GLASS = (243, 241, 243)
_TILE = 256


class Composed(NamedTuple):
    """``(H, W, 3)`` uint8 pixels, and their ``(H, W)`` mask: -1 on glass, 0 on tissue, 1 on the lesion."""

    pixels: np.ndarray
    mask: np.ndarray


def paint_tissue(crowded: bool, rng: np.random.Generator, side: int = 256) -> np.ndarray:
    """A drawing in the colours of H&E: fibres with a few small nuclei, or ``crowded`` with large ones."""
    fibres = ndimage.gaussian_filter(rng.normal(size=(side, side)), (1.2, 7), mode="wrap")
    eosin = (0.55 + 0.22 * fibres / fibres.std()).clip(0.05)[..., None] * np.array([0.1, 0.65, 0.3])
    picture = Image.fromarray((245 * np.exp(-eosin)).astype(np.uint8))
    draw = ImageDraw.Draw(picture)
    for x, y in rng.uniform(0, side, (side**2 // (450 if crowded else 3000), 2)):
        across, down = rng.uniform(5, 9, 2) if crowded else (rng.uniform(4, 8), rng.uniform(2, 3))
        colour = np.array([105, 60, 145]) * rng.uniform(0.75, 1.25)
        draw.ellipse((x - across, y - down, x + across, y + down), fill=tuple(colour.astype(int).tolist()))
    return np.asarray(picture)


def _blob(
    shape: tuple[int, int], middle: Sequence[float], radius: float, rng: np.random.Generator
) -> np.ndarray:
    """A rounded shape. Its middle (x, y) and its radius are shares of the picture's sides."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    radii = radius * (1 + sum(0.16 / k * np.sin(k * angles + rng.uniform(0, 7)) for k in (2, 3, 5)))
    points = (np.stack([np.cos(angles), np.sin(angles)], 1) * np.asarray(radii)[:, None] + middle) * shape[
        ::-1
    ]
    picture = Image.new("1", shape[::-1])
    ImageDraw.Draw(picture).polygon(points.ravel().tolist(), fill=1)
    return np.asarray(picture)


def patchwork(pieces: Sequence[np.ndarray], shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Pieces of one size, drawn at random and flipped, side by side from a random offset."""
    height, width = pieces[0].shape[:2]
    rows = [
        np.hstack(
            [
                pieces[int(rng.integers(len(pieces)))][:: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
                for _ in range(shape[1] // width + 2)
            ]
        )
        for _ in range(shape[0] // height + 2)
    ]
    top, left = rng.integers(height), rng.integers(width)
    return np.vstack(rows)[top : top + shape[0], left : left + shape[1]]


def compose_slide(
    tissue: Sequence[np.ndarray],
    lesion: Sequence[np.ndarray],
    size: tuple[int, int],
    rng: np.random.Generator,
    *,
    pen: bool = True,
    radii: tuple[float, float] = (0.15, 0.26),
) -> Composed:
    """A section made of ``tissue`` pieces, with one patch of the ``lesion`` pieces if there are any.

    The patch's radius lies between the ``radii``, which are shares of the slide's sides.
    """
    shape = size[1], size[0]
    section = _blob(shape, (0.5, 0.5), 0.41, rng)
    pixels = np.where(section[..., None], patchwork(tissue, shape, rng), np.array(GLASS, np.uint8))
    mask = section.astype(np.int8) - 1
    if len(lesion):
        inside = section & _blob(shape, rng.uniform(0.35, 0.65, 2).tolist(), rng.uniform(*radii), rng)
        pixels[inside], mask[inside] = patchwork(lesion, shape, rng)[inside], 1
    if pen:
        mark = _blob(shape, (0.07, 0.08), 0.06, rng) & ~section
        pixels[mark] = ((30, 60, 160), (20, 120, 90), (35, 35, 40))[rng.integers(3)]
    return Composed(pixels, mask)


def write_pyramid(path: str | PathLike[str], pixels: np.ndarray, mpp: float, *, enlarge: int = 1) -> None:
    """A tiled, JPEG-compressed TIFF that OpenSlide reads. ``enlarge`` imitates a finer scanner."""
    import tifffile

    with tifffile.TiffWriter(path) as tiff:
        for i, level in enumerate(_levels(Image.fromarray(pixels), enlarge)):
            per_cm = 1e4 * enlarge / mpp / 4**i
            tiff.write(
                np.asarray(level),
                tile=(_TILE, _TILE),
                compression="jpeg",
                compressionargs={"level": 90},
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER",
                subfiletype=int(i > 0),
                description="A composed slide" if i == 0 else None,
                metadata=None,
            )


def _levels(picture: Image.Image, enlarge: int) -> Iterator[Image.Image]:
    picture = picture.resize((picture.width * enlarge, picture.height * enlarge), Image.Resampling.BICUBIC)
    yield picture
    while max(picture.size) > 2 * _TILE:
        picture = picture.reduce(4)
        yield picture
