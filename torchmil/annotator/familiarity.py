"""What a model recognises of its training data: inputs that are unlike it, and its patients."""

import hashlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchmil.core.bags import Bags, BagStore, bag_max, bag_spans, bag_sum, spread
from torchmil.core.devices import TensorState, full_precision, to_numpy, upload
from torchmil.core.folds import split_rows
from torchmil.core.memory import spans
from torchmil.extraction.features.glass import GLASS_WEIGHT
from torchmil.functional import centred_squared_distance, owners_of, shared_centres
from torchmil.inputs.base import Labelled
from torchmil.io.labels.labels import id_columns, id_key
from torchmil.io.tables import header_key
from torchmil.learners.common.base import Learner
from torchmil.learners.common.scaling import area_shares

# Tell an input that is unlike anything in training, and so gets no call.

_MARGIN = 2.0  # on the squared distance that nearly all held-out instances stay within

_MOST_REGIONS = 24_000  # that it is fitted on, or takes at once
_CLUSTERED = 4096  # regions that the centres are found among
_REGION_CENTRES = 256
_OF_AN_IMAGE = 0.1  # that must be familiar
_BARE = 0.2  # of a region of glass, at most, is tissue

_MOST_BAGS = 512  # of tiles, that it is fitted on or takes at once
_PER_BAG = 32  # tiles that a bag is judged by
_TILE_CENTRES = 64
_TILE_FOLDS = 4
_OF_A_SLIDE = 0.5  # that must be familiar


class KnownInstances(TensorState):
    """Shared cluster centres of the training instances. An input is familiar if enough of it lies near them.

    Attributes:
        centre, factor: the scaling of the features.
        known: ``(centres, D)``, scaled.
        limit: the squared distance that counts as near.
        region_limit: a wider one, beyond which a single region gets no term. Only regions have it.
        glass_counts: whether blank training images had terms, such as "fat". Only regions have it.
        blank_centres: ``(centres,)`` booleans, where glass is not white or corners are dark.
    """

    centre: Tensor
    factor: Tensor
    known: Tensor
    limit: Tensor
    region_limit: Tensor
    glass_counts: Tensor
    blank_centres: Tensor

    @property
    def of_regions(self) -> bool:
        """Whether the instances are the regions of images, and no tiles or plain rows."""
        return "region_limit" in self._buffers

    @full_precision
    def unfamiliar(self, bags: BagStore) -> np.ndarray:
        """``(B,)`` booleans."""
        if self.of_regions:
            runs = map(bags.read_bags, bag_spans(bags.host_sizes, _MOST_REGIONS))
            return torch.cat([self.are_unfamiliar(run) for run in runs]).cpu().numpy()
        samples = (_sample(bags, np.arange(len(bags))[span]) for span in spans(len(bags), _MOST_BAGS))
        return torch.cat([self.are_unfamiliar(sample) for sample in samples]).cpu().numpy()

    def are_unfamiliar(self, bags: Bags) -> Tensor:
        """`unfamiliar`, from all the instances of some bags at once."""
        scaled = self.scaled(bags)
        near = _nearest(scaled.instances, self.known) <= self.limit
        areas = area_shares(scaled)
        if not self.of_regions:
            return bag_sum(near * areas, scaled.sizes)[:, 0] < _OF_A_SLIDE
        content = areas * ~self.bare(scaled)
        familiar, whole = bag_sum(torch.cat([near * content, content], 1), scaled.sizes).unbind(1)
        return familiar <= _OF_AN_IMAGE * whole

    def scaled(self, bags: Bags) -> Bags:
        """The bags in the learner's units, on this model's device."""
        bags = bags.to(self.centre.device, torch.float32)
        return bags.with_instances((bags.instances - self.centre) * self.factor)

    def strange(self, scaled: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions that resemble no training region."""
        return _nearest(scaled.instances, self.known) > self.region_limit

    def bare(self, scaled: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions of glass, unless glass has a term."""
        bare = is_glass(scaled) & ~self.glass_counts
        if "blank_centres" not in self._buffers:
            return bare
        return bare | self.blank_centres[self._centres_of(scaled)][:, None]

    def _centres_of(self, scaled: Bags) -> Tensor:
        return centred_squared_distance(scaled.instances, self.known).argmin(1)

    @full_precision
    def learn_blanks(self, bags: Bags, filled: Tensor) -> None:
        """Mark the centres of blank regions, from the ``(total, 1)`` share of each region that is not blank.

        The fullest region of each image keeps its centre unmarked, or a small object might get no call.
        """
        scaled = self.scaled(bags)
        centres = to_numpy(self._centres_of(scaled))
        shares = to_numpy(filled)[:, 0]
        is_blank = shares < _BARE
        fullest = np.maximum.reduceat(shares, scaled.host_sizes.cumsum() - scaled.host_sizes)
        is_fullest = (shares == fullest.repeat(scaled.host_sizes)) & (shares > 0)
        overlooked = is_blank & ~to_numpy(is_glass(scaled))[:, 0]
        blank, others = (
            np.bincount(centres[rows], minlength=len(self.known)) for rows in (overlooked, ~is_blank)
        )
        marked = blank > others
        marked[centres[is_fullest]] = False
        if marked.any():
            self.register_buffer("blank_centres", upload(marked, scaled.device))

    @full_precision
    def refine(self, bags: Bags, scores: Tensor, shares: Tensor | None) -> Tensor:
        """The learner's ``(total, terms)`` scores, joined with a classifier's; zero on unfamiliar regions."""
        scaled = self.scaled(bags)
        scores = scores.to(self.centre.device)
        if shares is not None:
            # Between regions that score alike, the larger is the better witness.
            areas = area_shares(scaled)
            size = areas / spread(bag_max(areas, scaled.sizes), scaled.sizes, areas.shape[0]).clamp_min(1e-12)
            scores = (scores * shares[:, : scores.shape[1]]).sqrt() * size**0.05
        return scores * ~(self.strange(scaled) | self.bare(scaled))


def is_glass(bags: Bags) -> Tensor:
    """``(total, 1)`` booleans: the regions that are mostly glass."""
    areas = torch.ones_like(bags.instances[:, :1]) if bags.areas is None else bags.areas.sum(1, keepdim=True)
    return areas <= 2 * GLASS_WEIGHT


@full_precision
@torch.no_grad()
def fit_known_instances(
    learner: Learner, store: BagStore, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> KnownInstances | None:
    """Fit on the training bags and their labels. None if there are too few bags of tiles to tell."""
    factor = learner.factor_.float().clone()
    # The bins that training never filled stay, since they reveal new colours.
    for run in (store.sources[name] for name in store.shared_units):
        factor[run.start : run.stop] = factor[run.start : run.stop].amax()
    scaling = KnownInstances({"centre": learner.centre_.float(), "factor": factor})
    if store.read_bags(slice(0, 1)).areas is None:
        state = _of_tiles(scaling, store, groups, seed)
    else:
        state = _of_regions(scaling, store, y, groups, seed)
    return KnownInstances(scaling.state_dict() | state) if state else None


def _of_regions(
    scaling: KnownInstances, store: BagStore, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> dict[str, Tensor]:
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(store))
    chosen = np.sort(order[bag_spans(store.host_sizes[order], _MOST_REGIONS)[0]])
    scaled = scaling.scaled(store.read_bags(chosen))
    owners = np.unique(owners_of(chosen, groups), return_inverse=True)[1].repeat(scaled.host_sizes)

    def centres(rows: np.ndarray) -> Tensor:
        rows = rng.permutation(rows)[:_CLUSTERED]
        return shared_centres(
            scaled.instances[upload(rows, scaled.device)], owners[rows], _REGION_CENTRES, seed
        )

    distances = _held_out_distances(scaled.instances, rng.permutation(owners.max() + 1)[owners] % 2, centres)
    labels = upload(y[chosen], scaled.device)
    blank = bag_sum((~is_glass(scaled)).float(), scaled.sizes) == 0
    return {
        "known": centres(np.arange(len(owners))),
        "limit": _limit(distances, 0.95),
        "region_limit": _limit(distances, 0.995),
        "glass_counts": ((blank & (labels == 1)).sum(0) > 0.1 * (labels == 1).sum(0)).any(),
    }


def _of_tiles(
    scaling: KnownInstances, store: BagStore, groups: np.ndarray | None, seed: int
) -> dict[str, Tensor]:
    chosen = np.sort(np.random.default_rng(seed).permutation(len(store))[:_MOST_BAGS])
    owners = np.unique(owners_of(chosen, groups), return_inverse=True)[1].repeat(_PER_BAG)
    if owners.max() + 1 < _TILE_FOLDS:
        return {}
    sample = scaling.scaled(_sample(store, chosen)).instances

    def centres(rows: np.ndarray) -> Tensor:
        return shared_centres(
            sample[upload(rows[::4], sample.device)], owners[rows[::4]], _TILE_CENTRES, seed
        )

    by_bag = _held_out_distances(sample, owners % _TILE_FOLDS, centres).view(-1, _PER_BAG)
    return {
        "known": centres(np.arange(len(owners))),
        "limit": _limit(by_bag.quantile(_OF_A_SLIDE, dim=1), 0.99),
    }


def _held_out_distances(
    instances: Tensor, folds: np.ndarray, centres: Callable[[np.ndarray], Tensor]
) -> Tensor:
    """Measured to the ``centres`` of other inputs or patients only, as a new one will be."""
    distances = [
        _nearest(instances[upload(held, instances.device)], centres(others))[:, 0]
        for others, held in split_rows(folds)
        if len(others)
    ]
    return torch.cat([instances.new_zeros(0), *distances])


def _nearest(instances: Tensor, centres: Tensor) -> Tensor:
    return centred_squared_distance(instances, centres).amin(1, keepdim=True)


def _sample(bags: BagStore, chosen: np.ndarray) -> Bags:
    """Some bags, each of `_PER_BAG` instances that are spread evenly through it."""
    sizes = bags.host_sizes
    starts = sizes.cumsum() - sizes
    rows = starts[chosen, None] + (2 * np.arange(_PER_BAG) + 1) * sizes[chosen, None] // (2 * _PER_BAG)
    return Bags.from_packed(bags.read_rows(rows.ravel()), np.full(len(chosen), _PER_BAG))


def _limit(distances: Tensor, share: float) -> Tensor:
    """Well beyond a share of the distances. A model of one image has none, and knows no limit."""
    if not len(distances):
        return distances.new_full((), torch.inf)
    return _MARGIN * distances.quantile(share, interpolation="higher").clamp_min(1)


# Recognise the patients that a model was trained on, without keeping their ids.


class KnownPatients(NamedTuple):
    """Salted hashes of the training ids. They can confirm a guessed id, so they are private.

    Attributes:
        columns: the headers that the ids stood under, so that other tables' columns are recognised.
        digests: int64. The first is the salt.
    """

    columns: list[str]
    digests: np.ndarray

    @classmethod
    def of(cls, training: Labelled) -> "KnownPatients | None":
        """From the groups, and from the columns that name patients. None if there are neither."""
        found = _id_columns(training, ())
        ids = sorted({key for keys in found.values() for key in keys if key is not None})
        if not ids:
            return None
        salt = _digest("\n".join(ids), 0)  # the same fit writes the same file
        return cls(list(found), np.array([salt, *sorted(_digest(key, salt) for key in ids)], dtype=np.int64))

    def among(self, others: Labelled) -> tuple[int, str]:
        """How many of the others have a training id, and a phrase that counts those ids."""
        salt, *digests = self.digests.tolist()
        known = set(digests)
        for header, keys in _id_columns(others, self.columns).items():
            if shared := [key for key in keys if key is not None and _digest(key, salt) in known]:
                column = f" (by {header!r})" if header else ""
                return len(shared), f"{len(set(shared))} of the training patients or groups{column}"
        return 0, ""


def _id_columns(labelled: Labelled, headers: Collection[str]) -> dict[str, list[str | None]]:
    """The ids in each column that names patients, makes the bags or the groups, or has one of ``headers``."""
    labels = labelled.labels
    wanted = set(map(header_key, filter(None, headers)))
    groups = None if labelled.groups is None else list(map(id_key, labelled.groups.tolist()))
    found = {}
    patients = id_columns(labels.columns)[:1]
    for header in sorted(labels.columns, key=patients.__contains__, reverse=True):
        values = labels.columns[header]
        named = header in patients or header_key(header) in wanted or values == labels.images
        if named or groups is not None:
            keys = [id_key(str(value)) for value in values]
            if named or keys == groups:
                found[header] = keys
    return found if groups is None or groups in found.values() else found | {"": groups}


def _digest(text: str, salt: int) -> int:
    digest = hashlib.blake2b(f"{salt} {text}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
