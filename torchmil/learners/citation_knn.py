"""Citation-kNN (Wang and Zucker) under the average Hausdorff distance."""

from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.devices import Draws, full_precision
from torchmil.core.errors import check_count
from torchmil.core.memory import MIB, chunk_budget, spans
from torchmil.functional import average_hausdorff, prototype_distance
from torchmil.kernels.distances import lift, listed_distances
from torchmil.learners.common.base import Learner
from torchmil.learners.common.scaling import ScaledBags, refuse_if_too_slow

# The locality matrix: medoids among the training bags, and a row of nearby bags for each.
# On real bags, a query's rows must cover a fifth of the training set to hold 95% of its true neighbours. So
# the distances to the medoids also give each bag a place, by landmark multidimensional scaling, and only the
# bags of those rows that are nearest to the query's place are compared exactly.

_SAMPLE = 2000  # bags among which the medoids are sought


class Locality(NamedTuple):
    """The matrix, and a map of the bags on which to rank the members of its rows."""

    medoids: Tensor  # (s,) bag numbers
    rows: Tensor  # (s, bags) bool
    projection: Tensor  # (s, r): from squared distances to the medoids, to a place on the map
    places: Tensor  # (bags, r)


def build_locality(bags: Bags, count: int, seed: int, memory_budget: int | None) -> Locality:
    """A row holds the medoid's K nearest bags, K being twice the mean cluster, and also its own cluster,
    so that every bag is in some row.
    """
    count = min(count, len(bags))
    sample = Draws(seed, bags.device).subset(len(bags), max(_SAMPLE, 4 * count))
    some = bags[sample]
    medoids = sample[_k_medoids(average_hausdorff(some, some, memory_budget=memory_budget), count)]
    to_bags = average_hausdorff(bags[medoids], bags, memory_budget=memory_budget)
    nearest = to_bags.topk(min(len(bags), 2 * len(bags) // count), largest=False).indices
    rows = torch.zeros_like(to_bags, dtype=torch.bool).scatter_(1, nearest, True)
    rows.scatter_(0, to_bags.argmin(0, keepdim=True), True)
    projection = _landmark_scaling(to_bags[:, medoids].double().square()).float()
    return Locality(medoids, rows, projection, to_bags.square().T @ projection)


def _k_medoids(between: Tensor, count: int, rounds: int = 5) -> Tensor:
    """Start from the first bags; move each medoid to the member closest to the rest of its cluster."""
    medoids = torch.arange(count, device=between.device)
    for _ in range(rounds):
        member = torch.zeros_like(between[:count]).scatter_(0, between[medoids].argmin(0, keepdim=True), 1.0)
        cost = (member @ between).masked_fill_(member == 0, torch.inf)
        medoids = torch.where(member.any(1), cost.argmin(1), medoids)
    return medoids


def _landmark_scaling(squared: Tensor) -> Tensor:
    """De Silva and Tenenbaum's landmark MDS: distances on the map approximate those between the bags."""
    values, vectors = torch.linalg.eigh(
        squared.mean(0) + squared.mean(1, keepdim=True) - squared.mean() - squared
    )
    kept = max(1, int((values > 1e-3 * values[-1]).sum()))
    return vectors[:, -kept:] * values[-kept:].clamp_min(1e-12).rsqrt()


def search_locality(
    queries: Bags, bags: Bags, locality: Locality, probes: int, shortlist: int, memory_budget: int | None
) -> tuple[Tensor, Tensor]:
    """``(queries, shortlist)`` distances and bag numbers, from the rows of each query's nearest medoids.

    The shortlist is those of their bags that lie nearest on the map. Its spare places are infinitely far.
    """
    to_medoids = average_hausdorff(queries, bags[locality.medoids], memory_budget=memory_budget)
    nearest = to_medoids.topk(min(probes, len(locality.medoids)), largest=False).indices
    centre, rows = locality.places.mean(0), locality.rows.view(torch.uint8)
    left = lift(to_medoids.square() @ locality.projection, centre)
    right = lift(locality.places, centre, right=True)
    budget, parts = chunk_budget(memory_budget, bags.device, cpu=16 * MIB), []
    for span in spans(len(queries), budget // (8 * len(bags))):
        inside = reduce(torch.Tensor.bitwise_or_, (rows.index_select(0, row) for row in nearest[span].T))
        estimate = (left[span] @ right.T).clamp_min_(1e-30).div_(inside.float())  # infinite outside the rows
        parts.append(estimate.topk(min(shortlist, len(bags)), largest=False, sorted=False))
    estimate, index = map(torch.cat, zip(*parts))
    return listed_distances(queries, bags, index, memory_budget).masked_fill_(
        estimate.isinf(), torch.inf
    ), index


# The learner.

_REFERENCES = (1, 2, 3, 5, 8, 12, 18, 25)
_NEIGHBOURS = 64  # how many of the nearest bags are examined to break ties
_TIE_BREAK = 1e-3  # the part of the confidence that comes from distances, not votes


@dataclass(eq=False, repr=False)
class CitationKNN(Learner):
    """Wang and Zucker's nearest-neighbour vote among bags, under the average Hausdorff distance.

    A bag's references are its R nearest training bags. Its citers are the training bags that would count
    it among their own C nearest. Its confidence is the fraction of both sets that is positive, and the
    distances to the nearest positive and negative bags break ties. An instance is scored by the votes of
    the R training bags that hold its closest matches. The model keeps all the training bags.

    Args:
        references, citers: R and C. By default, leave-one-out validation chooses R, and C is R + 2.
        locality: whether to search approximately, which is far faster with thousands of training bags.
            The locality matrix lists the neighbours of some representative bags, the medoids, and a query
            searches only the lists of its nearest medoids.
        medoids: the number of medoids; by default twice the square root of the number of training bags.
        probes: how many medoids' lists a query searches; by default a quarter of them, and at least four.
        shortlist: how many of the most promising bags in those lists are compared with the query exactly.
        standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        references_, citers_: the R and C in use.
        radii_: each training bag's distance to its C-th nearest.

    In this example, a bag is positive if it holds an instance near 5.

    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> model = CitationKNN(references=3).fit(bags, [0, 1] * 4)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    >>> model.references_, model.citers_
    (3, 5)
    """

    references: int | None = None
    citers: int | None = None
    _: KW_ONLY
    locality: bool = False
    medoids: int | None = None
    probes: int | None = None
    shortlist: int = 384

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor:
        check_count("references", self.references, optional=True)
        check_count("citers", self.citers, 0, optional=True)
        check_count("medoids", self.medoids, optional=True)
        check_count("probes", self.probes, optional=True)
        check_count("shortlist", self.shortlist)
        medoids = self.medoids or round(2 * len(data) ** 0.5)
        searched = min(1.0, 2 * (medoids + self.shortlist) / len(data)) if self.locality else 1.0
        refuse_if_too_slow(self, data, 2.0 * searched * data.total**2 * (data.width + 32))
        bags = data.whole()
        self.instances_ = bags.instances
        self.sizes_ = bags.sizes
        self.labels_ = y
        self.search_ = [self.probes or max(4, medoids // 4), self.shortlist] if self.locality else None
        if self.locality:
            built = build_locality(bags, medoids, self.seed, self._tile_budget)
            self.medoids_, self.locality_, self.projection_, self.places_ = built
        near, index, radii = self._neighbours_of_training_bags(bags, groups)
        closeness = torch.cat([_closeness(near[s], y[index[s]]) for s in self._spans(len(bags))])
        best_loss = torch.full_like(near[0, 0], torch.inf)
        best = torch.zeros_like(y)
        candidates = self._candidates(len(bags))
        losses = []
        for references, citers in candidates:
            votes = _reference_votes(near, index, y, references) + _citer_votes(near, index, y, citers)
            held_out = _confidence(votes, closeness)
            losses.append((held_out - y).square().nanmean())
            best = torch.where(losses[-1] < best_loss, held_out, best)
            best_loss = torch.minimum(losses[-1], best_loss)
        self.references_, self.citers_ = candidates[int(torch.stack(losses).argmin())]
        self.radii_ = radii[:, self.citers_ - 1] if self.citers_ else torch.full_like(radii[:, 0], -1)
        return best

    def holds_training_features(self) -> bool:
        return True

    def _candidates(self, count: int) -> list[tuple[int, int]]:
        options = _REFERENCES if self.references is None else (self.references,)
        pairs = [(r, r + 2 if self.citers is None else self.citers) for r in options]
        return list(dict.fromkeys((min(r, count), min(c, count - 1)) for r, c in pairs))

    def _spans(self, queries: int) -> list[slice]:
        return spans(queries, self._queries_at_once())

    def _queries_at_once(self) -> int:
        return self._budget(self.labels_.device) // (4 * self._floats_per_query())

    def _floats_per_query(self) -> int:
        return 3 * len(self.labels_) + 4 * _NEIGHBOURS * self.labels_.shape[1]

    def _floats_per_instance(self) -> int:
        return self._floats_per_query() * len(self.labels_) // len(self.instances_)

    def _neighbours_of_training_bags(
        self, bags: Bags, groups: np.ndarray | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each bag's nearest outside its group, as distances and indices; and its distances to any others."""
        count = min(
            len(bags), max(_NEIGHBOURS, self.references or 0, self.citers or 0, (self.references or 0) + 2)
        )
        own = torch.arange(len(bags), device=bags.device)
        group = own if groups is None else torch.as_tensor(groups, device=bags.device)
        parts = []
        for span in self._spans(len(bags)):
            found, listed = self._search(bags if span.stop - span.start == len(bags) else bags[span], bags)
            anyone = outside = _nearest(
                found.masked_fill_(own[span, None] == listed, torch.inf), listed, count
            )
            if groups is not None:
                outside = _nearest(
                    found.masked_fill_(group[span, None] == group[listed], torch.inf), listed, count
                )
            parts.append((*outside, anyone[0]))
        near, index, radii = map(torch.cat, zip(*parts))
        return near, index, radii

    def _search(self, queries: Bags, training: Bags) -> tuple[Tensor, Tensor]:
        """Each query's distances, and the bags that they are to: a row per query, or one row of all bags."""
        if self.search_ is None or torch.compiler.is_compiling():
            everyone = torch.arange(len(training), device=training.device)
            return average_hausdorff(queries, training, memory_budget=self._tile_budget), everyone
        locality = Locality(self.medoids_, self.locality_, self.projection_, self.places_)
        probes, shortlist = self.search_
        return search_locality(queries, training, locality, probes, shortlist, self._tile_budget)

    def _vote(self, found: Tensor, listed: Tensor, citers: bool) -> Tensor:
        near, index = _nearest(found, listed, max(_NEIGHBOURS, self.references_))
        votes = _reference_votes(near, index, self.labels_, self.references_)
        if citers:
            # The margin lets a copy of the C-th neighbour in, however the two distances were rounded.
            cited = (found <= self.radii_.clamp_max(1e30)[listed] * (1 + 1e-5)).float()
            ballots = _ballots(self.labels_).flatten(1)
            if listed.ndim == 1:
                votes += (cited @ ballots).view_as(votes)
            else:
                votes += F.embedding_bag(listed, ballots, mode="sum", per_sample_weights=cited).view_as(votes)
        return _confidence(votes, _closeness(near, self.labels_[index]))

    def _predict(self, bags: Bags) -> Tensor:
        training = Bags.from_packed(self.instances_, self.sizes_)
        runs = bags.in_runs(self._queries_at_once())
        return torch.cat([self._vote(*self._search(run, training), True) for run in runs])

    @full_precision
    def neighbours(self, bag: Bags) -> tuple[Tensor, list[int], list[int]]:
        """One bag's distance to each training bag, and then its references and its citers, nearest first."""
        training = Bags.from_packed(self.instances_, self.sizes_)
        distances = average_hausdorff(self._scale(bag.to(training.device)), training)[0]
        order = distances.argsort(stable=True)
        cites = distances <= self.radii_ * (1 + 1e-5)
        return distances, order[: self.references_].tolist(), order[cites[order]].tolist()

    def _score_instances(self, bags: Bags) -> Tensor:
        training = Bags.from_packed(self.instances_, self.sizes_)
        everyone = torch.arange(len(training), device=training.device)
        matches = (
            prototype_distance(training, run.instances, memory_budget=self._tile_budget).T
            for run in bags.singles().in_runs(self._queries_at_once())
        )
        return torch.cat([self._vote(found, everyone, False) for found in matches])


def _nearest(found: Tensor, listed: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``count`` distances in rising order, and their bags. Where there are too few, the rest are infinite."""
    near, place = found.topk(min(count, found.shape[1]), largest=False)
    spare = (0, count - near.shape[1])
    return F.pad(near, spare, value=torch.inf), F.pad(listed.expand_as(found).gather(1, place), spare)


def _ballots(labels: Tensor) -> Tensor:
    """``(..., T) -> (..., 2, T)``: a positive vote, and a vote at all. Unknown labels abstain."""
    return torch.stack([labels == 1, ~labels.isnan()], -2).float()


def _reference_votes(near: Tensor, index: Tensor, labels: Tensor, count: int) -> Tensor:
    table = F.pad(_ballots(labels).flatten(1), (0, 0, 0, 1))  # the last row stands for "nobody"
    voters = torch.where(near.isfinite(), index, len(labels))[:, :count].contiguous()
    return table[voters].sum(1).unflatten(1, (2, -1))


def _citer_votes(near: Tensor, index: Tensor, labels: Tensor, count: int) -> Tensor:
    """Among the training bags, each casts its ballot for its own nearest."""
    ballots = _ballots(labels)
    votes = torch.zeros_like(ballots)
    for rank in range(count):
        votes.index_add_(0, index[:, rank], ballots * near[:, rank, None, None].isfinite())
    return votes


def _closeness(near: Tensor, labels: Tensor) -> Tensor:
    """``(B, T)`` in 0..1: above one half when the nearest positive is nearer than the nearest negative."""
    beyond = 1.5 * near.nan_to_num(posinf=0).amax(1)[:, None, None] + 1e-12
    near = torch.minimum(near[..., None], beyond)
    positive, negative = (torch.where(labels == value, near, beyond).amin(1) for value in (1, 0))
    return (negative + 1e-12) / (positive + negative + 2e-12)


def _confidence(votes: Tensor, closeness: Tensor) -> Tensor:
    share = torch.where(votes[:, 1] > 0, votes[:, 0] / votes[:, 1], closeness)
    return torch.lerp(share, closeness, _TIE_BREAK)
