"""Existence-based multiple-instance learning (Yuan, Wang and Song)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from torch import Tensor

from torchmil.core.bags import Bags
from torchmil.core.errors import InputError, check_choice, check_count, check_positive
from torchmil.core.folds import assign_folds
from torchmil.core.memory import spans
from torchmil.functional import kmeans, nearest_squared
from torchmil.learners.common.base import Learner
from torchmil.learners.common.boosting import bin_columns, boost, follow_rounds, quantile_edges
from torchmil.learners.common.scaling import ScaledBags, refuse_if_too_slow
from torchmil.learners.common.training import Training
from torchmil.tasks import Terms

# EBMIL's candidates: positive and opposite prototypes for a chunk of terms, mapped and binned.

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


# The learner.

_WIDTHS = (0.25, 1.0, 4.0)


class Prototype(NamedTuple):
    """A prototype that EBMIL chose for a term, as `EBMIL.explain` lists it.

    Attributes:
        source: the feature source whose columns the prototype lies in.
        kind: "positive" for an instance of a positive bag, or "opposite" for a centre of negative instances.
        weight: what a bag's score gains from an instance near the prototype. It may be negative.
        bag, instance: the positions of a positive prototype in the training bags; None for an opposite one.
    """

    source: str
    kind: Literal["positive", "opposite"]
    weight: float
    bag: int | None
    instance: int | None


@dataclass(eq=False, repr=False)
class EBMIL(Learner):
    """Yuan, Wang and Song's existence-based learner, which boosts over distances from bags to prototypes.

    Positive prototypes are the instances of a term's positive bags. Opposite prototypes are k-means
    centres of the negative bags' instances, from three runs. A bag's distance to a prototype is measured
    in each feature source separately. Each such distance is one column for class-balanced real AdaBoost,
    so choosing columns also chooses sources. The model keeps only the chosen prototypes, which `explain`
    lists.

    Args:
        rounds: the number of boosting rounds, or "paper" for 1.1 times each term's number of positive bags.
        bins: the number of intervals into which a weak learner divides its column, from 2 to 256.
        criterion: how a round chooses its column: by Schapire and Singer's "z", or by the weighted "error"
            as Yuan, Wang and Song do.
        shrinkage: the factor on each weak learner's output. Yuan, Wang and Song use 1.
        sweeps: how many times each column is considered in all. Each round sees only a random part of the
            columns, which curbs overfitting. With None, every round sees every column, as in the paper.
        binning: "quantile" for bins of equal weight, with both classes weighted alike, or "width" for equal
            steps of the similarity exp(-d^2 / delta2).
        delta2: the width of that similarity, as a multiple of a source's mean squared distance between
            instances. Only "width" uses it. By default, cross-validation chooses it.
        opposite: whether to use opposite prototypes.
        per_source: if false, all the features count as one source (early fusion).
        max_prototypes: a term with more positive instances than this uses a random sample of them.
        standardize, seed, device, memory_budget: as for every `Learner`.

    Attributes:
        choices_, edges_, answers_: for each term and round, its prototype, bin edges and bins' answers.
        origins_: each prototype's bag and instance, or -1.

    In this example, a bag is positive if it holds an instance near 5.

    >>> rng = np.random.default_rng(0)
    >>> bags = [rng.normal([[0], [5 * (i % 2)]], 0.5) for i in range(40)]
    >>> model = EBMIL(rounds=10).fit(bags, [0, 1] * 20)
    >>> model.predict([np.array([[0.2], [4.9]]), np.array([[0.2], [0.1]])]).tolist()
    [1, 0]
    """

    rounds: int | Literal["paper"] = 200
    _: KW_ONLY
    bins: int = 4
    criterion: Literal["z", "error"] = "z"
    shrinkage: float = 0.25
    sweeps: int | None = 2
    binning: Literal["quantile", "width"] = "quantile"
    delta2: float | None = None
    opposite: bool = True
    per_source: bool = True
    max_prototypes: int = 4096

    def _check_settings(self) -> None:
        if self.rounds != "paper":
            check_count("rounds", self.rounds)
        check_count("sweeps", self.sweeps, optional=True)
        check_count("bins", self.bins, 2)
        if self.bins > 256:
            raise InputError(f"bins must be at most 256, got {self.bins}")
        check_choice("criterion", self.criterion, ("z", "error"))
        check_choice("binning", self.binning, ("quantile", "width"))
        check_positive("shrinkage", self.shrinkage)
        check_positive("delta2", self.delta2, optional=True)
        check_count("max_prototypes", self.max_prototypes)

    def training_options(self) -> frozenset[str]:
        return frozenset({"validation", "callback"})

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> None:
        self._check_settings()
        labels = y.cpu().numpy()
        sources = data.sources if self.per_source else {"all": slice(0, data.width)}
        # Lists, as JSON gives them back.
        self.sources_: list[Any] = [[name, run.start, run.stop] for name, run in sources.items()]
        positives = (labels == 1).sum(0)
        columns = np.minimum(data.sizes @ (labels == 1), self.max_prototypes)
        columns += centre_counts(positives).sum(0)
        # The factor leaves room for the passes that follow the mapping, once per source.
        refuse_if_too_slow(self, data, 5.0 * columns.sum() * data.total * (data.width + 8 * len(sources)))
        self.delta2_ = self._choose_delta2(data, labels, groups) if self.binning == "width" else None
        rounds = (
            np.ceil(1.1 * positives).astype(int)
            if self.rounds == "paper"
            else np.full_like(positives, self.rounds)
        )

        # Filled in place: small results kept between large temporaries would fragment the heap.
        fields: list[Tensor] = []
        for terms in _term_chunks(columns, data.budget // (6 * len(sources) * len(data))):
            parts = self._fit_terms(data, y[:, terms], labels[:, terms], int(rounds.max()))
            fields = fields or [part.new_empty(y.shape[1], *part.shape[1:]) for part in parts]
            for field, part in zip(fields, parts):
                field[torch.as_tensor(terms, device=y.device)] = part
        source, origin, vectors, edges, answers, scores = fields
        taken = (
            torch.arange(answers.shape[1], device=y.device)
            < torch.as_tensor(rounds, device=y.device)[:, None]
        )
        # Scores grow with the rounds. Scaled so that a typical training bag gets 0.98, none saturates.
        margin = ((scores * taken).sum(1) / 4).clamp_min(0.5)
        self.edges_ = edges
        self.answers_ = answers * (taken / margin[:, None])[..., None]
        self._keep_prototypes(data, source.flatten(), origin.flatten(), vectors.flatten(0, 1))
        monitor = self._monitor(data, y)
        kept = follow_rounds(self._votes, answers.shape[1], self._floats_per_instance(), data, y, monitor)
        for name in ("edges_", "answers_", "choices_"):
            setattr(self, name, getattr(self, name)[:, :kept].contiguous())
        self.history_ = monitor.history

    def _choose_delta2(self, data: ScaledBags, y: np.ndarray, groups: np.ndarray | None) -> float:
        if self.delta2 is not None:
            return self.delta2
        folds = assign_folds(y, groups, 3, self.seed)
        truth = torch.as_tensor(y, device=data.device)
        losses = []
        for delta2 in _WIDTHS:
            trial = clone(self).set_params(delta2=delta2)
            held_out = trial.cross_predict_terms(data.store, y, groups, folds, Terms(), None, Training())
            losses.append((held_out - truth).square().nanmean())
        return _WIDTHS[int(torch.stack(losses).argmin())]

    def _fit_terms(self, data: ScaledBags, y: Tensor, labels: np.ndarray, rounds: int) -> tuple[Tensor, ...]:
        """For each term and round: the source, origin, vector, edges, answers and mean margin."""
        search = PrototypeSearch(data, labels, self.max_prototypes, self.opposite, self.seed)
        found = []
        for _, start, stop in self.sources_:
            columns = slice(start, stop)
            delta2 = None
            if self.delta2_ is not None:
                spread = (
                    data.rows(data.sample(1024, np.random.default_rng(self.seed)))[:, columns].square().sum(1)
                )
                delta2 = self.delta2_ * 2 * float(spread.mean()) + 1e-12
            found.append(search.candidates(columns, self.bins, delta2, self._tile_budget))
        turns = 1 if self.sweeps is None else -(-rounds // self.sweeps)
        dealt = torch.as_tensor(search.turns(len(found), turns), device=y.device).flatten(1)
        binned = torch.cat([candidates.binned for candidates in found])[dealt]
        choice, answers = boost(binned, y.T, self.bins, rounds, self.criterion, self.shrinkage, turns)
        column = dealt.gather(1, choice)
        pairs = len(search.prototype)
        source = column // pairs
        row = torch.as_tensor(search.prototype, device=y.device)[column % pairs]
        edges = torch.cat([candidates.edges for candidates in found])[column]
        vectors = edges.new_zeros(*row.shape, max(candidates.vectors.shape[1] for candidates in found))
        for i, candidates in enumerate(found):
            vectors[..., : candidates.vectors.shape[1]] += candidates.vectors[row] * (source == i)[..., None]
        chosen = binned.gather(1, choice[..., None].expand(-1, -1, len(data))).long()
        margins = (answers.gather(2, chosen) * (2 * y.T[:, None] - 1)).nanmean(2)
        return source, search.origins[row], vectors, edges, answers, margins

    def _keep_prototypes(self, data: ScaledBags, source: Tensor, origin: Tensor, vectors: Tensor) -> None:
        """Store each chosen prototype once, grouped by source."""
        keys = torch.cat([source[:, None], origin[:, None], vectors.double()], 1).cpu().numpy()
        keys, choices = np.unique(keys, axis=0, return_inverse=True)
        self.choices_: Tensor = torch.as_tensor(choices.reshape(self.answers_.shape[:2]), device=data.device)
        for i, (_, start, stop) in enumerate(self.sources_):
            kept = keys[keys[:, 0] == i, 2 : 2 + stop - start]
            setattr(self, f"prototypes_{i}_", torch.as_tensor(kept.astype(np.float32), device=data.device))
        row = keys[:, 1].astype(np.int64)
        bag = np.searchsorted(data.sizes.cumsum(), row, side="right")
        origins = np.where(row[:, None] < 0, -1, np.stack([bag, row - data.starts[bag]], 1))
        self.origins_ = torch.as_tensor(origins, device=data.device)

    def holds_training_features(self) -> bool:
        return True

    def _prototypes(self) -> list[tuple[str, slice, Tensor]]:
        return [
            (str(name), slice(start, stop), getattr(self, f"prototypes_{i}_"))
            for i, (name, start, stop) in enumerate(self.sources_)
        ]

    def _floats_per_instance(self) -> int:
        return 2 * len(self.origins_) + 6 * self.choices_.numel()

    def _predict(self, bags: Bags) -> Tensor:
        return self._votes(bags).sum(2).sigmoid()

    def _votes(self, bags: Bags) -> Tensor:
        """``(B, T, rounds)``: what each round adds to the logits."""
        squared = [
            nearest_squared(bags.with_instances(bags.instances[:, columns]), vectors, self._tile_budget).T
            for _, columns, vectors in self._prototypes()
        ]
        chosen = torch.cat(squared)[self.choices_]
        bins = bin_columns(chosen, self.edges_).long()
        return self.answers_.gather(2, bins).permute(2, 0, 1)

    def explain(self) -> dict[str, list[Prototype]]:
        """Return each term's list of `Prototype` records, in falling order of absolute weight.

        >>> bags = [np.array([[0.0], [5.0 * (i % 2)]]) for i in range(8)]
        >>> model = EBMIL(rounds=4, sweeps=None, opposite=False).fit(bags, [[0], [1]] * 4, terms=["five"])
        >>> best = model.explain()["five"][0]
        >>> best.kind, bags[best.bag][best.instance].tolist()
        ('positive', [5.0])
        """
        self._check_fitted()
        return {term: [prototype for prototype, _ in chosen] for term, chosen in self._chosen().items()}

    def nearest_instances(self, term: str, bags: Bags) -> list[tuple[Prototype, int]]:
        """The term's prototypes as in `explain`, each with the row of the bags' instance that is nearest."""
        instances = self.describe(bags.singles())
        vectors = [(columns, vector) for _, columns, each in self._prototypes() for vector in each]
        return [
            (prototype, int((instances[:, vectors[i][0]] - vectors[i][1]).norm(dim=1).argmin()))
            for prototype, i in self._chosen()[term]
        ]

    def _chosen(self) -> dict[str, list[tuple[Prototype, int]]]:
        """Each term's prototypes, with their positions among all."""
        result: dict[str, list[tuple[Prototype, int]]] = {term: [] for term in self.terms_}
        if not len(self.learned_):
            return result
        names = [name for name, _, vectors in self._prototypes() for _ in range(len(vectors))]
        gains = self.answers_[..., 0] - self.answers_[..., -1]
        totals = gains.new_zeros(len(gains), len(names)).scatter_add_(1, self.choices_, gains).cpu().numpy()
        origins = self.origins_.tolist()
        for term, weights in zip(self.learned_.tolist(), totals):
            for i in sorted(np.flatnonzero(weights), key=lambda i: -abs(weights[i])):
                bag, instance = origins[i] if origins[i][0] >= 0 else (None, None)
                kind: Literal["positive", "opposite"] = "opposite" if bag is None else "positive"
                prototype = Prototype(names[i], kind, float(weights[i]), bag, instance)
                result[self.terms_[term]].append((prototype, int(i)))
        return result


def _term_chunks(columns: np.ndarray, limit: int) -> list[np.ndarray]:
    """Terms with like numbers of columns together, at most ``limit`` padded columns at a time."""
    chunks: list[list[int]] = [[]]
    for term in np.argsort(columns, kind="stable"):
        if chunks[-1] and (
            (len(chunks[-1]) + 1) * columns[term] > limit or columns[term] > 2 * columns[chunks[-1][0]]
        ):
            chunks.append([])
        chunks[-1].append(term)
    return [np.array(chunk) for chunk in chunks]
