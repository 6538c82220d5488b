"""JSEG (Deng and Manjunath): regions that are uniform in their mix of colours."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.errors import check_count, check_positive
from torchmil.core.types import Record
from torchmil.extraction.segmentation.base import Segmenter, bounded_size, shrink_to_luv
from torchmil.functional import kmeans
from torchmil.kernels.distances import squared_distance
from torchmil.kernels.superpixels import coordinates

_PIXELS = 16384


class JSEG(Segmenter):
    """Deng and Manjunath's segmenter, which finds regions that are uniform in their mix of colours.

    It quantises the colours into classes, and computes the J image, which is high where the classes in a
    window lie apart, as they do at a border. Regions grow from the valleys of J, and similar neighbours
    merge. It works on a copy of at most 16,384 pixels. Growing and merging always run on the CPU.

    Call it on ``(B, 3, H, W)`` images, uint8 or float in 0..1. It returns ``(B, H, W)`` int64 regions,
    numbered from 0 in each image.

    Args:
        regions: the largest number of regions that an image may have.
        colors: the number of colour classes per image.
        windows: the window widths for the J image, one per scale. An even width is raised by one.
        merge: neighbours merge while the distance between their class histograms is below this.
        seed: the seed for the colour quantisation.
        memory_budget: bytes of working memory, which sets how many images are processed at once.

    >>> image = torch.zeros(1, 3, 48, 48)
    >>> image[:, 0, :, 24:] = 1  # black on the left, red on the right
    >>> JSEG(regions=2)(image)[0, 24, [0, 16, 32, 47]].tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        regions: int = 16,
        *,
        colors: int = 10,
        windows: tuple[int, ...] = (17, 9),
        merge: float = 0.4,
        seed: int = 0,
        memory_budget: int | None = None,
    ) -> None:
        super().__init__()
        check_count("regions", regions)
        check_count("colors", colors)
        check_count("the number of windows", len(windows))
        check_count("the smallest window", min(windows), 3)
        check_positive("merge", merge)
        self.regions, self.colors, self.merge = int(regions), colors, merge
        self.windows = tuple(sorted((window | 1 for window in windows), reverse=True))
        self.seed, self.memory_budget = seed, memory_budget

    def settings(self) -> Record:
        return {name: getattr(self, name) for name in ("regions", "colors", "windows", "merge", "seed")}

    def _bytes_per_image(self, height: int, width: int) -> int:
        return min(height * width, _PIXELS) * self.colors * 60 + 16 * height * width

    def _segment(self, images: Tensor, cells: Tensor | None, filters: Tensor | None) -> Tensor:
        height, width = bounded_size(images.shape[-2], images.shape[-1], _PIXELS)
        luv = shrink_to_luv(images, height, width)
        smooth = F.avg_pool2d(luv, 3, 1, 1, count_include_pad=False).flatten(2).mT.round().double()
        # Whole numbers tie in distance, and rounding, which depends on the batch, would then decide.
        smooth += 1e-3 * torch.sin(smooth + smooth.roll(1, -1) * 2**0.5 + smooth.roll(2, -1) * 3**0.5)
        palette = kmeans(smooth[:, :: 1 + height * width // 4096], self.colors, seed=self.seed)
        classes = squared_distance(smooth, palette).argmin(-1).view(-1, height, width)
        scales = torch.stack([j_image(classes, self.colors, window) for window in self.windows], 1)
        regions = [
            _merge(_grow(j, self.windows), image, self.colors, self.merge, self.regions)
            for j, image in zip(scales.cpu().numpy(), classes.cpu().numpy())
        ]
        return torch.as_tensor(np.stack(regions), device=images.device, dtype=torch.int64)


def _window_sums(x: Tensor, window: int) -> Tensor:
    half = window // 2
    table = F.pad(x, (half + 1, half, half + 1, half)).cumsum(-1)
    table = (table[..., window:] - table[..., :-window]).cumsum(-2)
    return table[..., window:, :] - table[..., :-window, :]


def j_image(classes: Tensor, count: int, window: int) -> Tensor:
    """J = (S_T - S_W) / S_W around each pixel of ``(B, H, W)`` classes.

    S_T is the scatter of the window's positions and S_W their scatter within each class, so J is
    high where the classes keep apart (a border), and low where they are mixed or alone.
    """
    member = (classes[:, None] == torch.arange(count, device=classes.device)[:, None, None]).double()
    y, x = coordinates(classes.shape[-2], classes.shape[-1], member)
    mass, sum_y, sum_x = (_window_sums(member * factor, window) for factor in (1.0, y, x))
    class_means = ((sum_y.square() + sum_x.square()) / mass.clamp_min(1)).sum(1)
    window_mean = (sum_y.sum(1).square() + sum_x.sum(1).square()) / mass.sum(1)
    within = _window_sums(y.square() + x.square(), window) - class_means
    return ((class_means - window_mean).clamp_min(0) / within.clamp_min(1)).float()


def _grow(scales: np.ndarray, windows: tuple[int, ...]) -> np.ndarray:
    """From the coarsest scale on: seed each region's valleys of J, and flood the region from them."""
    from scipy import ndimage
    from skimage.measure import label
    from skimage.segmentation import watershed

    regions = np.zeros(scales.shape[1:], dtype=np.int64)
    for j, window in zip(scales, windows):
        area = np.bincount(regions.ravel())
        mean = np.bincount(regions.ravel(), j.ravel()) / area
        spread = np.sqrt(np.bincount(regions.ravel(), ((j - mean[regions]) ** 2).ravel()) / area)
        seeds, most = np.zeros_like(regions), 0
        for depth in (-0.6, -0.4, -0.2, 0.0, 0.2, 0.4):  # the threshold that gives the most valleys wins
            valleys = label((j <= (mean + depth * spread)[regions]) * (regions + 1), connectivity=1)
            large = np.bincount(valleys.ravel()) >= 0.4 * window**2
            large[0] = False
            if large.sum() > most:
                seeds, most = valleys * large[valleys], large.sum()
        # A region with no valley at this scale stays as it is.
        seeded = ndimage.maximum(seeds, regions, np.arange(len(area))) > 0
        seeds = np.where(seeded[regions], seeds, seeds.max() + 1 + regions)
        regions = label(watershed(j, seeds), connectivity=1).astype(np.int64) - 1
    return regions


def _merge(regions: np.ndarray, classes: np.ndarray, colors: int, threshold: float, limit: int) -> np.ndarray:
    """Join the adjacent pair with the closest class histograms, until none is close and few remain."""
    count = regions.max() + 1
    histograms = np.bincount((regions * colors + classes).ravel(), minlength=count * colors).reshape(
        count, -1
    )
    adjacent = np.zeros((count, count), dtype=bool)
    adjacent[regions[1:], regions[:-1]] = adjacent[regions[:, 1:], regions[:, :-1]] = True
    first, second = np.nonzero(np.triu(adjacent | adjacent.T, 1))
    owner = np.arange(count)
    for remaining in range(count, 1, -1):
        area = histograms.sum(1)
        shares = histograms / area[:, None]
        distance = np.linalg.norm(shares[first] - shares[second], axis=1)
        if distance.min() >= threshold:
            if remaining <= limit:
                break
            distance *= np.sqrt(np.minimum(area[first], area[second]))  # over the limit: small ones first
        kept, gone = first[distance.argmin()], second[distance.argmin()]
        histograms[kept] += histograms[gone]
        owner[owner == gone] = first[first == gone] = second[second == gone] = kept
        first, second = first[first != second], second[first != second]
    return np.unique(owner, return_inverse=True)[1][regions]
