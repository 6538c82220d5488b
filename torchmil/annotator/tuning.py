"""Fine-tune a fitted model's networks end to end, and make an ordinary model of the result."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import clone
from torch import Tensor, nn

from torchmil.annotator.estimator import Annotator
from torchmil.annotator.maps.head import cells_loss, head_labels
from torchmil.annotator.maps.voting import Vote
from torchmil.annotator.mask_fitting import least_confidence
from torchmil.annotator.module import Described, PaddedExtractor, PaddedLearner
from torchmil.annotator.preparing import prepare_labelled, read_like
from torchmil.core.devices import full_precision, upload
from torchmil.core.errors import InputError, reraise
from torchmil.inputs.base import LabelsLike
from torchmil.inputs.opening import InputsLike


class FineTuning(nn.Module):
    """The loss of a copy of a fitted `Annotator`, for training its networks and the head on its cells.

    Call it on ``(B, 3, H, W)`` floats in 0..1, and their ``(B, terms)`` labels of 1, 0 or NaN. The loss
    is the sum of the cells' loss and of the learner's. The learner's own weights stay as they are. So do the
    statistics of batch normalisation, unless you call ``train()``. When it is trained, call `finish`.

    Attributes:
        features, head: the parts to train.
    """

    def __init__(self, annotator: Annotator) -> None:
        super().__init__()
        annotator.kind.require_terms("fine-tuning")
        masks = annotator.mask_model_
        if annotator.extractor_ is None or masks is None or masks.encoder is None or not masks.reads_backbone:
            raise InputError("fine-tuning needs a model of images whose masks come from a network's maps")
        self.task = annotator.kind
        self.extractor = PaddedExtractor(annotator.extractor_)
        self.learner = PaddedLearner(annotator)
        self.vote = deepcopy(annotator.vote_ or Vote(masks.settings, masks.encoder, masks.head))  # type: ignore[arg-type]
        self.requires_grad_(False).eval()
        for part in (self.features, self.head):
            part.requires_grad_()
        self.start = annotator

    @property
    def features(self) -> nn.Module:
        return self.extractor.extractor.features

    @property
    def head(self) -> nn.Module:
        return self.vote.head

    def forward(self, images: Tensor, y: Tensor) -> Tensor:
        described = self.extractor(images)  # under the caller's autocast
        confidences = self.learner(described.features, described.areas).confidences
        return self._loss(confidences, described, y)

    @full_precision
    def _loss(self, confidences: Tensor, described: Described, y: Tensor) -> Tensor:
        cells, counted = self.vote.cells(described.pictures)
        settings = self.vote.settings
        labels, allowed = head_labels(y, settings.healthy, settings.background)
        of_learner = self.task.loss(self.task.to_logits(confidences), y)
        return of_learner + cells_loss(
            self.vote.head, cells.flatten(1, 2), counted.flatten(1), labels, allowed
        )

    def finish(
        self, images: InputsLike, terms: LabelsLike, held_out: LabelsLike, *, groups: ArrayLike | None = None
    ) -> Annotator:
        """A new `Annotator` with the tuned networks, whose map votes with the tuned head.

        Args:
            images: a folder that holds the images of both the others.
            terms: the labels that it was tuned on. The learner and the masks are fitted on them again.
            held_out: the labels of other patients' images. A tuned network knows its own images too well, so
                only these can show how far the confidences are to be trusted.
            groups: for ``terms``, as in `Annotator.fit`.
        """
        start = self.start
        assert start.extractor_ is not None
        terms = read_like(start, terms)
        if terms.terms != start.terms_:
            raise InputError("`terms` must be the labels that the model was fitted on")
        features = deepcopy(start.extractor_.features)
        features.load_state_dict(self.features.state_dict())
        model = clone(start).set_params(features=features, mask_steps=0).fit(images, terms, groups=groups)
        vote = Vote(self.vote.settings, deepcopy(self.vote.encoder), deepcopy(self.vote.head))
        inputs, _, labelled = prepare_labelled(model, images, held_out)
        if model.patients_ is not None and (shared := model.patients_.among(labelled))[0]:
            raise InputError(f"`held_out` has images from {shared[1]}, which would flatter the model")
        confidences = []
        votes = []
        for batch in inputs.stream(labelled.positions, reraise, "weighing the vote"):
            confidences.append(model.learner_.predict_values(batch.bags))
            votes.append(vote.of_batch(batch)[0].mean(1))
        device = votes[0].device
        y = upload(model.kind.encode(labelled.labels.matrix_for(model.terms_)).astype(np.float32), device)
        joined = vote.weigh(
            model.kind, torch.cat(confidences).to(device), torch.cat(votes), y, labelled.groups
        )
        model.vote_ = vote
        model.set_params(mask_steps=start.mask_steps).fit_masks(images, terms)
        assert model.mask_model_ is not None
        least = least_confidence(joined, y, vote.settings.healthy)
        model.mask_model_.settings = replace(model.mask_model_.settings, least_confidence=least)
        return model
