"""The map's vote on an image's terms, weighed against the learner on held-out folds."""

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.annotator.maps.cells import CellEncoder
from torchmil.annotator.maps.head import Head
from torchmil.annotator.maps.mask_model import MaskModel, MaskSettings, backbone_maps, filled_cells
from torchmil.core.devices import full_precision
from torchmil.extraction.views import Batch, Pictures, by_shape, stacked
from torchmil.io.model_files import within
from torchmil.learners.common.calibration import Calibrator
from torchmil.tasks import Task
from torchmil.tasks.conformal import decision_state

_MEMBERS = 3  # the learner, the map of each term, and the map of any term
_LEAST_GAIN = 0.02  # nats of held-out loss for each image, for which the cells are worth their time
_RECORD = ("thresholds_", "conformal_", "conformal_columns_", "conformal_shares_")


class Vote(nn.Module):
    """It has a head of its own, so the masks can be learned again while the confidences stay.

    Its confidences are not the learner's, so it also has the thresholds and the held-out scores that a
    `Learner` has, by the same names.
    """

    thresholds_: Tensor
    conformal_: Tensor
    conformal_columns_: Tensor
    conformal_shares_: Tensor

    def __init__(self, settings: MaskSettings, encoder: CellEncoder, head: Head) -> None:
        super().__init__()
        self.settings = settings
        self.encoder = encoder
        self.head = head
        self.calibrator = Calibrator(_MEMBERS, head.output.shape[1] - 1, head.output.device, by_term=True)

    @classmethod
    def restore(cls, settings: MaskSettings, state: dict[str, Tensor]) -> "Vote":
        """From a ``state_dict``."""
        encoder = CellEncoder(within(state, "encoder."))
        vote = cls(settings, encoder, Head(len(encoder.axes), state["head.output"].shape[1]))
        for name in _RECORD:
            vote.register_buffer(name, state[name])
        vote.load_state_dict(state)
        return vote.requires_grad_(False).eval()

    @full_precision
    def of_pictures(self, pictures: Pictures, masks: MaskModel | None = None) -> tuple[Tensor, Tensor | None]:
        """``(B, 3, terms + 1)``, as `Head.votes` gives them.

        The same model's ``masks`` have the same cells, so their logits come too, if those are all they need.
        """
        cells, counted = self.cells(pictures)
        votes = self.head.votes(cells.flatten(1, 2), counted.flatten(1))
        if masks is None or masks.head is None or masks.reads_backbone:
            return votes, None
        return votes, masks.logits(pictures.pixels, cells.movedim(-1, 1))

    def cells(self, pictures: Pictures) -> tuple[Tensor, Tensor]:
        """The pictures' ``(B, rows, columns, C)`` cells, and their `filled_cells`, which alone count."""
        backbone = backbone_maps(pictures.maps, self.settings)
        cells = self.encoder(pictures.pixels, backbone, self.settings.zoom, pictures.filters)
        return cells, filled_cells(pictures, self.settings)

    @torch.no_grad()
    def of_batch(self, batch: Batch, masks: MaskModel | None = None) -> tuple[Tensor, dict[int, Tensor]]:
        """`of_pictures` for images of any shapes. Any logits are on the host, by their image's row."""
        device = self.encoder.axes.device
        views = [view.with_picture() for view in batch.views]
        votes: dict[int, Tensor] = {}
        logits: dict[int, Tensor] = {}
        for rows in by_shape(views, device):
            pictures = stacked([views[i] for i in rows], device)._replace(filters=batch.filters_of(rows))
            of_group, for_masks = self.of_pictures(pictures, masks)
            votes |= dict(zip(rows, of_group))
            if for_masks is not None:
                logits |= dict(zip(rows, for_masks.cpu()))
        return torch.stack([votes[i] for i in range(len(views))]), logits

    @full_precision
    def forward(self, task: Task, confidences: Tensor, votes: Tensor) -> Tensor:
        """The learner's ``(B, terms)`` confidences, joined with the votes on those images."""
        return task.activate(self.calibrator(self._evidence(task, confidences, votes.mean(1))))

    def _evidence(self, task: Task, confidences: Tensor, votes: Tensor) -> Tensor:
        terms = votes[:, :-1].clone()
        any_term = votes[:, -1:].repeat(1, terms.shape[1])
        if (healthy := self.settings.healthy) is not None:
            terms[:, healthy] = any_term[:, healthy] = -votes[:, -1]
        return torch.stack([task.to_logits(confidences), terms, any_term])

    @full_precision
    @torch.no_grad()
    def weigh(
        self, task: Task, confidences: Tensor, votes: Tensor, y: Tensor, groups: np.ndarray | None
    ) -> Tensor:
        """Fit to held-out ``confidences`` and ``votes``, and return them joined."""
        joined = self.calibrator.fit(self._evidence(task, confidences, votes), y, task)
        thresholds = task.thresholds(lambda: joined, y)
        self.register_buffer("thresholds_", torch.full_like(y[0], 0.5) if thresholds is None else thresholds)
        for name, values in decision_state(joined, y, groups).items():
            self.register_buffer(name, values)
        self.requires_grad_(False).eval()
        return joined


@full_precision
@torch.no_grad()
def adds_anything(task: Task, confidences: Tensor, joined: Tensor, y: Tensor) -> bool:
    """Whether held-out confidences are clearly better once they are ``joined`` with a vote."""
    alone = Calibrator(1, y.shape[1], y.device, by_term=True).fit(task.to_logits(confidences)[None], y, task)
    before, after = (task.loss(task.to_logits(each), y) for each in (alone, joined))
    # A gain of a few nats in all is what the further weights would fit by chance.
    return bool(before - after > max(_LEAST_GAIN, _MEMBERS / len(y)))
