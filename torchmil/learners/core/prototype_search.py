"""EBMIL's candidates: positive and opposite prototypes for a chunk of terms, mapped and binned."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchmil.functional.kmeans import kmeans
from torchmil.functional.prototypes import nearest_squared
from torchmil.learners.core.boosting import bin_columns, quantile_edges
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import spans

_RUNS = (0.8, 1.0, 1.2)  # k over the number of positive bags; the paper has 40, 50 and 60 for 50
_MOST_CENTRES = 128
_FEWEST_PER_TURN = 4
_CLUSTERED = 4096  # instances that k-means sees


def positive_rows(data: ScaledBags, labels: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """The instances of one term's positive bags; a random ``limit`` of them if there are more."""
    rows = data.rows_of(np.flatnonzero(labels == 1))
    return (
        rows
        if len(rows) <= limit
        else np.sort(np.random.default_rng(seed).choice(rows, limit, replace=False))
    )


def centre_counts(positives: np.ndarray) -> np.ndarray:
    """``(runs, terms)``: k for each k-means run."""
    return np.ceil(np.outer(_RUNS, np.minimum(positives, _MOST_CENTRES))).astype(np.int64)


@dataclass
class Candidates:
    """For one source: the prototypes, and a column for each pair of a term and one of its prototypes."""

    vectors: Tensor  # (prototypes, the source's width)
    edges: Tensor  # (pairs, bins - 1), on the squared distance
    binned: Tensor  # (pairs, bags)


class PrototypeSearch:
    """The candidates of some terms. A positive prototype that several terms share is mapped once.

    Attributes:
        origins: ``(prototypes,)`` the training instance that each is, or -1 for a k-means centre.
        prototype, term: ``(pairs,)`` the two sides of each pair, in the order of the prototypes.
    """

    def __init__(self, data: ScaledBags, y: np.ndarray, limit: int, opposite: bool, seed: int) -> None:
        self.data, self.y, self.seed = data, y, seed
        rows = [positive_rows(data, labels, limit, seed) for labels in y.T]
        shared = np.unique(np.concatenate(rows))
        self.positives = data.rows(shared)
        own = [np.searchsorted(shared, mine) for mine in rows]
        self.counts, total = np.zeros((0, len(rows)), dtype=np.int64), len(shared)
        if opposite:
            sample = data.sample(_CLUSTERED, np.random.default_rng(seed))
            negative = y[np.searchsorted(data.sizes.cumsum(), sample, side="right")].T == 0
            self.sample = data.rows(sample)
            self.negative = torch.as_tensor(negative, device=data.device).float()
            self.counts = np.minimum(centre_counts((y == 1).sum(0)), negative.sum(1))
            starts = total + self.counts.cumsum().reshape(self.counts.shape) - self.counts
            own = [
                np.concatenate([mine, *map(np.arange, starts[:, t], starts[:, t] + self.counts[:, t])])
                for t, mine in enumerate(own)
            ]
            total += self.counts.sum()
        self.origins = torch.as_tensor(
            np.pad(shared, (0, total - len(shared)), constant_values=-1), device=data.device
        )
        order = np.argsort(np.concatenate(own), kind="stable")
        self.prototype = np.concatenate(own)[order]
        self.term = np.repeat(np.arange(len(own)), list(map(len, own)))[order]

    def turns(self, sources: int, count: int) -> np.ndarray:
        """``(terms, count, width)``: each term's columns, dealt at random into ``count`` turns.

        A column's number is source x pairs + pair. Short turns repeat their last, which changes no choice.
        """
        dealt = []
        for term in range(self.y.shape[1]):
            columns = np.add.outer(len(self.term) * np.arange(sources), np.flatnonzero(self.term == term))
            shuffled = np.random.default_rng(self.seed).permutation(columns.ravel())
            dealt.append(np.resize(shuffled, (count, max(_FEWEST_PER_TURN, -(-len(shuffled) // count)))))
        width = max(turns.shape[1] for turns in dealt)
        return np.stack([np.pad(turns, ((0, 0), (0, width - turns.shape[1])), "edge") for turns in dealt])

    def _vectors(self, columns: slice, tile_budget: int | None) -> Tensor:
        parts = [self.positives[:, columns]]
        for run, counts in enumerate(self.counts):
            centres = kmeans(
                self.sample[:, columns],
                max(1, int(counts.max())),
                weights=self.negative,
                active=torch.as_tensor(np.maximum(counts, 1), device=self.data.device),
                iterations=4,
                seed=self.seed + run,
                memory_budget=tile_budget,
            )
            used = np.flatnonzero(np.arange(centres.shape[1]) < counts[:, None])
            parts.append(centres.flatten(0, 1)[torch.as_tensor(used, device=centres.device)])
        return torch.cat(parts)

    def candidates(
        self, columns: slice, bins: int, delta2: float | None, tile_budget: int | None
    ) -> Candidates:
        """Class-balanced quantile bins, or with ``delta2`` bins of equal width in exp(-d^2 / delta2)."""
        data, vectors, edges, binned = self.data, self._vectors(columns, tile_budget), [], []
        balanced = torch.as_tensor(_balanced_sample(self.y, max(32, 4 * bins)), device=data.device)
        for span in spans(len(self.term), data.budget // (32 * len(data))):
            first, last = self.prototype[span][[0, -1]]
            mapped = [
                nearest_squared(chunk, vectors[first : last + 1], tile_budget).T
                for chunk in data.chunks(columns=columns)
            ]
            rows, terms = torch.as_tensor(
                np.stack([self.prototype[span] - first, self.term[span]]), device=data.device
            )
            squared = torch.cat(mapped, 1).index_select(0, rows)
            if delta2 is None:
                edges.append(quantile_edges(squared.gather(1, balanced[terms]), bins))
            else:
                edges.append(_even_edges(squared, bins, delta2))
            binned.append(bin_columns(squared, edges[-1]))
        return Candidates(vectors, torch.cat(edges), torch.cat(binned))


def _balanced_sample(y: np.ndarray, count: int) -> np.ndarray:
    """``(terms, 2 count)``: as many positive bags as negative, so that a rare term gets bins of its own."""
    sides = [np.flatnonzero(labels == side) for labels in y.T for side in (0, 1)]
    return np.reshape([bags[np.arange(count) * len(bags) // count] for bags in sides], (y.shape[1], -1))


def _even_edges(squared: Tensor, bins: int, delta2: float) -> Tensor:
    """Similarity falls with distance, so its even cuts can be kept as cuts on the distance."""
    nearest, farthest = squared.aminmax(dim=1, keepdim=True)
    shares = torch.arange(1, bins, device=squared.device) / bins
    return nearest - delta2 * torch.log1p(shares * torch.expm1((nearest - farthest) / delta2)) + 1e-7
