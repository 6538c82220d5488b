"""Choose the inputs that the masks learn from, and keep what they need while the bags are extracted."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchmil.annotator.maps.examples import Case, make_case, thinned
from torchmil.annotator.maps.head import FOLDS
from torchmil.annotator.maps.mask_model import any_finding
from torchmil.annotator.maps.training import Fitted, MaskTraining, fit_mask_model
from torchmil.annotator.maps.voting import Vote, adds_anything
from torchmil.annotator.model import Model
from torchmil.core.devices import upload
from torchmil.core.errors import InputError, check_count, listing, reraise
from torchmil.core.folds import assign_folds, encode_groups
from torchmil.core.layouts import Tiles
from torchmil.inputs.base import Inputs, Labelled, Sample
from torchmil.io.files import PathLike, is_own_export
from torchmil.io.outlines.drawn import Drawn
from torchmil.io.outlines.folders import MaskFolder
from torchmil.learners.common.base import Learner

# Find the outlines of a fit's inputs, and name what is wrong with them before any long work.


class Outlined:
    """The outlines that some of the inputs have. Each is read again when it is needed, to save memory.

    Args:
        parts: the files of a fit.
        labels: the row of labels for each position among those that has any.

    Attributes:
        paths: the file for each position that has outlines.
    """

    def __init__(
        self,
        masks: PathLike | None,
        table: PathLike | None,
        parts: Inputs,
        labels: dict[int, np.ndarray],
        terms: list[str],
    ) -> None:
        if not isinstance(masks, str | os.PathLike) or not os.path.isdir(masks):
            raise InputError(f"masks must be a folder of PNG, GeoJSON or ASAP XML files, got {masks!r:.200}")
        if not parts.has_places():
            raise InputError(f"{parts.where}: bags without coordinates have no masks; leave out `masks`")
        self.folder = MaskFolder(Path(masks), Path(table) if table else None, terms)
        self.paths = self._corrected(self._matched(parts, list(labels)))
        shown = {position: self.folder.read(path, None).columns for position, path in self.paths.items()}
        self.paths = {
            i: path for i, path in self.paths.items() if min(shown[i], default=np.inf) <= len(terms)
        }
        self._check_classes(terms)
        contradictions = [
            f"{parts.names[position]} ({terms[column]})"
            for position in self.paths
            for column in sorted(shown[position])
            if column < len(terms) and labels[position][column] == 0
        ]
        if contradictions:
            warnings.warn(
                f"{masks}: outlines a term that the labels do not give to {listing(contradictions, 20)}; "
                "the masks follow the outlines, and the terms follow the labels, so correct one of the two",
                stacklevel=2,
            )

    def read(self, position: int, plane: int) -> Drawn | None:
        return self.folder.read(self.paths[position], plane) if position in self.paths else None

    def _matched(self, parts: Inputs, positions: list[int]) -> dict[int, Path]:
        folder = self.folder
        fits = folder.fitting([parts.names[position] for position in positions])
        used = {path for paths in fits for path in paths}
        if not used:
            raise InputError(
                f"{folder.folder}: nothing there is named like a labelled input; it has "
                f"{listing(folder.files, 2) or 'no masks'}, and the inputs are such as "
                f"{parts.names[positions[0]]!r}"
            )
        if unused := [name for name in folder.files if folder.folder / name not in used]:
            warnings.warn(
                f"{folder.folder}: {len(unused)} files fit no input that has labels, and are left out: "
                f"{listing(unused, 3)}",
                stacklevel=2,
            )
        return {position: paths[0] for position, paths in zip(positions, fits) if paths}

    def _corrected(self, paths: dict[int, Path]) -> dict[int, Path]:
        """Without the model's own outlines, whose mistakes would outvote the few corrections."""
        corrected = {position: path for position, path in paths.items() if not is_own_export(path)}
        if not corrected:
            warnings.warn(
                f"{self.folder.folder}: all these outlines are as annotate wrote them, so they teach a "
                "model's own answers; export the corrected ones from QuPath over them",
                stacklevel=2,
            )
        elif len(corrected) < len(paths):
            warnings.warn(
                f"{self.folder.folder}: learning from the files that were changed, {len(corrected)} of "
                f"{len(paths)}; those that are as annotate wrote them are left out",
                stacklevel=2,
            )
        return corrected or paths

    def _check_classes(self, terms: list[str]) -> None:
        foreign = self.folder.foreign
        advice = (
            f"the terms are {listing(terms)}. Say what each stands for in `mask_values`, a table of "
            f"value,term with rows such as '{next(iter(foreign), 1)},{terms[0]}', or with 'none' as the term"
        )
        if not self.paths:
            found = f"its classes are {listing(foreign)}" if foreign else "its masks are empty"
            raise InputError(f"{self.folder.folder}: outlines none of the terms; {found}, and {advice}")
        if foreign:
            warnings.warn(
                f"{next(iter(foreign.values()))}: the outlines of {listing(foreign)} are left out; {advice}",
                stacklevel=2,
            )


# One fit's masks.

_MOST_IMAGES = 1500
_MOST_SLIDES = 160
_MOST_TILES = 24_000  # of all those slides together
_CLEAN = 0.85  # of the images without a finding, that get no outline even if they are called
_FEWEST_CLEAN = 20
_FEWEST_VOTERS = 30  # images, to weigh a vote on
_SURE = 0.9  # a finding that is called with this confidence is always outlined


class MaskFit:
    """One fit's masks. Gather the bags with its ``sample``, and call `fit` once the learner is fitted.

    Args:
        inputs: ready to be read.
        masks, table: a folder of outlines for some inputs, and the table of their values; or None.
        steps: in which the head learns to draw, or None to suit the data.
    """

    def __init__(
        self,
        inputs: Inputs,
        labelled: Labelled,
        masks: PathLike | None,
        table: PathLike | None,
        steps: int | None,
        seed: int,
    ) -> None:
        check_count("mask_steps", steps, 0, optional=True)
        if table is not None and masks is None:
            raise InputError("`masks` and `mask_values` go together")
        outcome = labelled.labels.task
        if outcome and (masks is not None or steps):
            raise InputError(f"`masks` and `mask_steps` teach where terms are, and do not apply to {outcome}")
        self.inputs = inputs
        self.labelled = labelled
        self.steps = steps
        self.rng = np.random.default_rng(seed)
        self.rows = dict(zip(labelled.positions, labelled.labels.matrix))
        self.labels = _labels_of_files(inputs, self.rows)
        self.outlined = None
        if masks is not None:
            self.outlined = Outlined(masks, table, inputs.parts, self.labels, labelled.labels.terms)
        has_masks = inputs.has_places() and not outcome
        self.sample = Sample(self._choose() if has_masks else [], needs_maps=steps != 0)
        groups = encode_groups(labelled.groups, len(labelled.labels))
        folds = (
            np.zeros(len(self.rows), int)
            if outcome
            else assign_folds(labelled.labels.matrix, groups, FOLDS, seed)
        )
        self.folds = {
            i: fold for each, fold in zip(self.rows, folds.tolist()) for i in inputs.part_positions(each)
        }

    def _choose(self) -> list[int]:
        """The files to learn from: those with outlines, and then each mix of terms in turn."""
        outlined = list(self.outlined.paths) if self.outlined else []
        known = [i for i, row in self.rows.items() if not np.isnan(row).all()]
        turns = {}
        counts = Counter[bytes]()
        for position in self.rng.permutation(known).tolist():
            mix = self.rows[position].tobytes()
            turns[position] = counts[mix]
            counts[mix] += 1
        files = [i for each in sorted(turns, key=turns.__getitem__) for i in self.inputs.part_positions(each)]
        most = _MOST_IMAGES if self.inputs.parts.has_regions else _MOST_SLIDES
        return list(dict.fromkeys(outlined + files[:most]))

    def fit(self, model: Model, positions: list[int], votes: bool = False) -> None:
        """Give the model its masks, if its bags have places. If it ``votes``, the map may join the learner.

        ``positions`` are those of the inputs that could be read.
        """
        readable = {i for position in positions for i in self.inputs.part_positions(position)}
        cases = dict(self._cases(model.learner_, sorted(readable & set(self.sample.ranks))))
        if not cases:
            return
        for position in positions:
            files = [cases[i] for i in self.inputs.part_positions(position) if i in cases]
            _require_somewhere(files, self.rows[position])
        features = None if model.extractor_ is None else model.extractor_.features
        training = MaskTraining(
            model.learner_,
            model.terms_,
            model.known_regions,
            len(getattr(features, "networks", [features])) > 0,
            np.array([self.folds[i] for i in cases]),
            self.steps,
            model.seed,
            self.inputs.progress,
            model.vote_,
            is_first=model.mask_model_ is None,
        )
        fitted = fit_mask_model(list(cases.values()), training)
        if model.mask_model_ is None:
            model.vote_, held_out = self._held_out(model, fitted, list(cases), positions, votes)
            least = 0.0 if held_out is None else least_confidence(*held_out, fitted.model.settings.healthy)
        else:  # the confidences have not changed
            least = model.mask_model_.settings.least_confidence
        fitted.model.settings = replace(fitted.model.settings, least_confidence=least)
        model.mask_model_ = fitted.model

    def _held_out(
        self, model: Model, fitted: Fitted, cases: list[int], positions: list[int], votes: bool
    ) -> tuple[Vote | None, tuple[Tensor, Tensor] | None]:
        """The vote if it helps, and the model's held-out confidences and the labels of a random sample."""
        confidences = model.learner_.held_out_confidences
        if confidences is None or len(confidences) != len(positions):
            return None, None
        _, labels, groups = self.labelled.only(positions)
        rows = np.sort(self.rng.permutation(np.flatnonzero(~np.isnan(labels.matrix).all(1)))[:_MOST_IMAGES])
        y = upload(model.kind.encode(labels.matrix)[rows], confidences.device).float()
        confidences = confidences[upload(rows, confidences.device)]
        if (
            votes
            and len(y) >= _FEWEST_VOTERS
            and self.inputs.has_pictures()
            and fitted.voter
            and fitted.model.encoder
        ):
            vote = Vote(fitted.model.settings, deepcopy(fitted.model.encoder), fitted.voter)
            known = {cases[i]: each for i, each in (fitted.votes or {}).items()}
            found = self._votes(vote, known, [positions[row] for row in rows])
            joined = vote.weigh(model.kind, confidences, found, y, None if groups is None else groups[rows])
            if adds_anything(model.kind, confidences, joined, y):
                return vote, (joined, y)
        return None, (confidences, y)

    def _votes(self, vote: Vote, known: dict[int, Tensor], sample: list[int]) -> Tensor:
        """Each image's votes, by the network that has not seen its fold. Some may be read again."""
        for batch in self.inputs.read(sorted(set(sample) - set(known)), reraise):
            for position, votes in zip(batch.positions, vote.of_batch(batch)[0]):
                known[position] = votes[self.folds[position]]
        return torch.stack([known[position] for position in sample])

    def _cases(self, learner: Learner, positions: list[int]) -> Iterator[tuple[int, Case]]:
        wanted = set(positions)
        for batch in self.sample.batches(self.inputs.parts, positions):
            scores = batch.bags.split(learner.score_instances_by_term(batch.bags))
            for row, (position, view) in enumerate(zip(batch.positions, batch.views)):
                placed = (
                    view.layout.are_places() if isinstance(view.layout, Tiles) else view.layout is not None
                )
                plane = view.layout.plane if isinstance(view.layout, Tiles) else 0
                drawn = self.outlined.read(position, plane) if self.outlined else None
                if drawn and not placed:
                    raise InputError(f"{drawn.path}: its input has no coordinates, so it cannot be outlined")
                if drawn and isinstance(view.layout, Tiles):
                    drawn = drawn.on(view.layout.geometry)
                if position in wanted and placed:
                    case = make_case(
                        batch.bags[row : row + 1], view, scores[row], self.labels[position], drawn
                    )
                    yield position, thinned(case, _MOST_TILES // len(positions), self.rng)


def least_confidence(confidences: Tensor, y: Tensor, healthy: int | None) -> float:
    """The confidence in any finding that few of the held-out images without a finding reach."""
    without = any_finding(confidences, healthy)[any_finding(y, healthy) == 0]
    return float(without.quantile(_CLEAN).clamp_max(_SURE)) if len(without) >= _FEWEST_CLEAN else 0.0


def _labels_of_files(inputs: Inputs, rows: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Each file's row of labels. Which of a patient's several files shows a term is unknown."""
    labels: dict[int, np.ndarray] = {}
    for position, row in rows.items():
        files = inputs.part_positions(position)
        labels |= dict.fromkeys(files, row if len(files) == 1 else np.where(row == 0, row, np.nan))
    return labels


def _require_somewhere(files: list[Case], labels: np.ndarray) -> None:
    """Each of a patient's terms has to show in the file where the learner scores it highest."""
    if len(files) == 0:
        return
    best = np.stack([case.scores.amax(0).cpu().numpy() for case in files]).argmax(0)
    for column in np.flatnonzero(labels == 1):
        files[best[column]].required[column] = True
