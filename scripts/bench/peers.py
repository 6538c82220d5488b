"""What a user would run without torchmil. Images are ``(H, W, 3)`` uint8."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_matrix
from skimage import graph, segmentation
from skimage.color import rgb2luv
from sklearn.cluster import spectral_clustering
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor


def _superpixels(image: np.ndarray) -> np.ndarray:
    return segmentation.slic(image, compactness=30, n_segments=400, start_label=0)


def skimage_cut(image: np.ndarray) -> np.ndarray:
    labels = _superpixels(image)
    return graph.cut_normalized(labels, graph.rag_mean_color(image, labels, mode="similarity"), rng=0)


def spectral_cut(weights: csr_matrix, solver: str) -> np.ndarray:
    """Ten regions of a pixel graph that is already built."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return spectral_clustering(
            weights, n_clusters=10, eigen_solver=solver, assign_labels="cluster_qr", random_state=0
        )


def ncut_pytorch(image: np.ndarray, device: torch.device) -> Tensor:
    """On the colour and the position of a half-size copy's pixels, which is the size that we cut at."""
    from ncut_pytorch import Ncut, kway_ncut

    luv = rgb2luv(image[::2, ::2])
    places = np.stack(np.indices(luv.shape[:2]), -1) / 2
    nodes = torch.tensor(np.concatenate([luv, places], -1), dtype=torch.float32, device=device).flatten(0, 1)
    return kway_ncut(Ncut(10, device=str(device)).fit_transform(nodes), device=str(device)).argmax(1)


def opencv_sift(image: np.ndarray) -> Any:
    import cv2

    return cv2.SIFT_create().detectAndCompute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None)


def cdist_hausdorff(x: Tensor) -> Tensor:
    """``(bags, instances, D)`` against itself: one ``torch.cdist``, then the minima."""
    distances = torch.cdist(x.flatten(0, 1), x.flatten(0, 1)).view(*x.shape[:2], *x.shape[:2])
    return (distances.amin(3).sum(1) + distances.amin(1).sum(2)) / (2 * x.shape[1])


def cdist_prototypes(x: Tensor, prototypes: Tensor) -> Tensor:
    return torch.cdist(x.flatten(0, 1), prototypes).unflatten(0, x.shape[:2]).amin(1)


def boosted_stumps(columns: np.ndarray, y: np.ndarray, bins: int, rounds: int) -> Any:
    model = HistGradientBoostingClassifier(max_iter=rounds, max_depth=1, max_bins=bins, early_stopping=False)
    return model.fit(columns, y)
