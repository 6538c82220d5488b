"""Data with no download: mosaics of the photographs that scikit-image ships, drawn slides, and a cohort."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from torchmil.io.files import check_own, write_own
from torchmil.io.images.pixels import encode

# Composed slides: pieces of pictures laid on glass, with outlines that are known.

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


# Mosaics, slides and a cohort.

__all__ = ["TERMS", "Mosaics", "make_cohort", "make_findings", "make_mosaics", "make_slides"]

# term -> scikit-image's name for the photograph, and the box (left, top, right, bottom) that shows the term
_PHOTOGRAPHS = {
    "brick": ("brick", (0, 0, 512, 512)),
    "cat": ("chelsea", (40, 0, 380, 300)),
    "grass": ("grass", (0, 0, 512, 512)),
    "gravel": ("gravel", (0, 0, 512, 512)),
    "retina": ("retina", (300, 300, 1100, 1100)),
    "space": ("hubble_deep_field", (0, 0, 1000, 872)),
    "tissue": ("immunohistochemistry", (0, 0, 512, 300)),
}
TERMS = list(_PHOTOGRAPHS)
"""The seven terms that a mosaic can show. A mask's values are positions in this list."""

_HEIGHT, _WIDTH = 144, 192


class Mosaics(NamedTuple):
    """The result of `make_mosaics`: three lists with one entry per image.

    Attributes:
        images: ``(144, 192, 3)`` uint8 RGB arrays.
        terms: the two or three terms that each image shows, in the order of `TERMS`.
        masks: ``(144, 192)`` integer arrays, in which the value i marks the pixels of ``TERMS[i]``.

    >>> images, terms, masks = make_mosaics(1)
    >>> [TERMS[i] for i in np.unique(masks[0])] == terms[0]
    True
    """

    images: list[np.ndarray]
    terms: list[list[str]]
    masks: list[np.ndarray]


@cache
def _half(term: str, lower: bool) -> Image.Image:
    from skimage import data

    name, (left, top, right, bottom) = _PHOTOGRAPHS[term]
    middle = (top + bottom) // 2
    box = (left, middle, right, bottom) if lower else (left, top, right, middle)
    return Image.fromarray(getattr(data, name)()).convert("RGB").crop(box)


def _patch(term: str, unseen: bool, rng: np.random.Generator) -> np.ndarray:
    photo = _half(term, unseen)
    scale = rng.uniform(0.7, 1.0) * min(1.5, photo.height / _HEIGHT)
    left, top = rng.uniform(0, photo.width - scale * _WIDTH), rng.uniform(0, photo.height - scale * _HEIGHT)
    box = (left, top, left + scale * _WIDTH, top + scale * _HEIGHT)
    patch = np.asarray(photo.resize((_WIDTH, _HEIGHT), Image.Resampling.BILINEAR, box))
    return (patch[:, :: rng.choice([-1, 1])] * rng.uniform(0.85, 1.15)).clip(0, 255).astype(np.uint8)


def make_mosaics(count: int, *, unseen: bool = False, seed: int = 0) -> Mosaics:
    """Compose labelled images from two or three photographs each, joined along wavy borders.

    Args:
        count: the number of images.
        unseen: whether to use the lower half of each photograph instead of the upper half. A test set
            made with it shares no pixel with a training set made without it.
        seed: the same seed gives the same mosaics.

    Returns:
        `Mosaics`, which holds the images, their terms and their masks.

    >>> mosaics = make_mosaics(2)
    >>> mosaics.images[0].shape, set(mosaics.terms[0]) <= set(TERMS)
    ((144, 192, 3), True)
    """
    rng = np.random.default_rng([seed, unseen])
    rows, columns = np.mgrid[:_HEIGHT, :_WIDTH]
    mosaics = Mosaics([], [], [])
    for _ in range(count):
        chosen = rng.choice(len(TERMS), rng.integers(2, 4), replace=False)
        y = rows + 7 * np.sin(columns / 19 + rng.uniform(0, 7)) - _HEIGHT * rng.uniform(0.35, 0.65)
        x = columns + 7 * np.sin(rows / 17 + rng.uniform(0, 7)) - _WIDTH * rng.uniform(0.35, 0.65)
        piece = np.floor((np.arctan2(y, x) / (2 * np.pi) + rng.uniform()) * len(chosen)).astype(int) % len(
            chosen
        )
        patches = np.stack([_patch(TERMS[i], unseen, rng) for i in chosen])
        mosaics.images.append(patches[piece, rows, columns])
        mosaics.terms.append([TERMS[i] for i in sorted(chosen)])
        mosaics.masks.append(chosen[piece])
    return mosaics


def make_findings(count: int, *, shadows: bool = True, seed: int = 0) -> Mosaics:
    """Draw grainy scans of 128 x 128 pixels, of which every second has a small dark "lesion".

    With ``shadows`` it casts one, which terms alone cannot tell from it. A mask is 0 on the lesion, else -1.

    >>> make_findings(2).terms
    [[], ['lesion']]
    """
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:128, :128]
    scans = Mosaics([], [], [])
    for has_lesion in np.arange(count) % 2 == 1:
        grain, layers = (
            ndimage.gaussian_filter(rng.normal(size=(128, 128)), reach) for reach in (0.8, (4, 20))
        )
        y, x = rng.uniform((22, 20), (70, 108))
        height, width = rng.uniform((7, 9), (11, 15))
        lesion = (np.hypot((rows - y) / height, (columns - x) / width) < 1) & has_lesion
        shadow = (np.abs(columns - x) < 0.8 * width) & (rows > y) & (rows < y + 40) & has_lesion & shadows
        shade = ndimage.gaussian_filter(np.select([lesion, shadow], [0.35, 0.55], 1.0), 0.7)
        grey = (150 + 45 * grain + 350 * layers) * shade
        scans.images.append(grey.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2))
        scans.terms.append(["lesion"] if has_lesion else [])
        scans.masks.append(lesion.astype(int) - 1)
    return scans


def make_slides(
    folder: str | PathLike[str], count: int, *, unseen: bool = False, seed: int = 0
) -> tuple[list[Path], list[list[str]]]:
    """Write composed slides: drawings in the colours of H&E, on glass, with a pen mark.

    Every second slide has a "lesion" of crowded nuclei. Half of each kind have 0.5 microns per pixel, and
    the others 0.25, as if from two scanners. Each is a pyramidal TIFF of 0.9 by 0.7 mm.

    Args:
        folder: where to write them.
        count: the number of slides.
        unseen: whether to draw other slides than the same seed does without it, for a test set.
        seed: the same seed gives the same slides.

    Returns:
        The slides' paths, and each slide's terms.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     make_slides(folder, 2)[1]
    [[], ['lesion']]
    """
    from torchmil.io.files import atomic_path, check_own, writing_own

    rng = np.random.default_rng([seed, unseen])
    paths = [Path(folder, f"{'test' if unseen else 'train'}_{i:02}.tif") for i in range(count)]
    check_own(paths)
    for i, path in enumerate(paths):
        tissue, lesion = ([paint_tissue(crowded, rng) for _ in range(4)] for crowded in (False, True))
        pixels = compose_slide(tissue, lesion if i % 2 else [], (1792, 1344), rng).pixels
        with writing_own(path), atomic_path(path) as partial:
            write_pyramid(partial, pixels, 0.5, enlarge=1 + i // 2 % 2)
    return paths, [["lesion"] * (i % 2) for i in range(count)]


def make_cohort(folder: str | PathLike[str], count: int, *, seed: int = 0) -> tuple[Path, Path]:
    """Write a composed cohort: a file of tile features for each patient, and a table of their outcomes.

    A slide is a grid of 8 x 8 tiles, with a round patch of aggressive tissue. The patch's size sets the
    columns ``share`` and ``grade``. With ``age`` and ``stage``, it also sets the hazard behind ``days``
    and ``status``. The other columns are ``slide`` and ``site``.

    Args:
        folder: where to write ``features/`` and ``patients.csv``.
        count: the number of patients.
        seed: the same seed gives the same cohort. Other seeds give other patients with the same disease.

    Returns:
        The folder of features, and the table.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     make_cohort(folder, 2)[1].read_text().splitlines()[0]
    'slide,site,age,stage,share,grade,days,status'
    """
    import torch

    from torchmil.io.files import check_own, write_own, writing_own

    rng = np.random.default_rng(seed)
    features = Path(folder, "features")
    table = Path(folder, "patients.csv")
    paths = [features / f"patient{number:03}.pt" for number in range(count)]
    check_own([table, *paths])
    features.mkdir(parents=True, exist_ok=True)
    grid = np.indices((8, 8)).reshape(2, -1).T
    lines = ["slide,site,age,stage,share,grade,days,status"]
    for number, path in enumerate(paths):
        patch = np.linalg.norm(grid - rng.uniform(2, 5, 2), axis=1) < rng.uniform(0.5, 3.5)
        tiles = rng.normal(size=(len(grid), 8)) + 2 * patch[:, None] * (np.arange(8) < 3)
        content = {"features": torch.from_numpy(tiles).float(), "coords": torch.from_numpy(224 * grid)}
        with writing_own(path):
            torch.save(content, path)
        lines.append(",".join([path.stem, f"site {'ABC'[number % 3]}", *_clinical_cells(patch.mean(), rng)]))
    write_own(table, ("\n".join(lines) + "\n").encode())
    return features, table


def _clinical_cells(share: float, rng: np.random.Generator) -> list[str]:
    """From a patient's age to their status, given the share of aggressive tissue. Some stages are unknown."""
    age = rng.integers(40, 85)
    stage = rng.integers(3)
    measured = share + rng.normal(0, 0.04)
    grade = 1 + np.searchsorted((0.12, 0.33), measured)
    event = rng.exponential(1500 / np.exp(6 * (share - 0.25) + 0.03 * (age - 62) + 0.6 * (stage - 1)))
    last_visit = rng.uniform(300, 3000)
    return [
        str(age),
        "" if rng.uniform() < 0.1 else "I" * (1 + stage),
        f"{measured:.3f}",
        f"G{grade}",
        f"{min(event, last_visit):.0f}",
        "Dead" if event <= last_visit else "Alive",
    ]


# The demo's images, slides, masks and tables as files, so that the other commands can be tried on them.


def write_mosaics(out: Path, split: str, count: int, seed: int) -> list[Path]:
    """A split's images and its table, with true masks for the test split."""
    mosaics = make_mosaics(count, unseen=split == "test", seed=seed)
    paths = [out / split / f"{split}_{i:03}.jpg" for i in range(count)]
    masks = [out / "masks" / f"{path.stem}.png" for path in paths if split == "test"]
    check_own([*paths, *masks])
    for path, image in zip(paths, mosaics.images):
        write_own(path, encode(Image.fromarray(image), "JPEG", quality=92))
    for path, mask in zip(masks, mosaics.masks):
        write_own(path, encode(Image.fromarray(mask.astype("uint8") + 1), "PNG"))
    _write_table(out / "mask_values.csv", [("value", "term"), *enumerate(TERMS, 1)])
    _write_labels(out / f"{split}.csv", paths, mosaics.terms)
    return paths


def write_slides(out: Path, split: str, count: int, seed: int) -> list[Path]:
    """A split's slides and its table."""
    paths, terms = make_slides(out / split, count, unseen=split == "test", seed=seed)
    _write_labels(out / f"{split}.csv", paths, terms)
    return paths


def _write_labels(table: Path, paths: list[Path], terms: list[list[str]]) -> None:
    rows = [(path.name, ";".join(each)) for path, each in zip(paths, terms)]
    _write_table(table, [("image", "terms"), *rows])


def _write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_own(path, text.getvalue().encode())
