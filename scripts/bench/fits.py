"""Whole fits on composed data, with the accuracy that shows whether they worked on this device."""

import numpy as np
import torch

import torchmil
from bench.neural import NAMES, composed_slides
from bench.tables import duration, heading, row
from bench.timing import Clock
from torchmil.demo import make_mosaics


def _masks(clock: Clock) -> None:
    train, test = make_mosaics(100), make_mosaics(30, unseen=True)
    annotator = torchmil.Annotator(device=clock.device)
    seconds = clock.once(lambda: annotator.fit(train.images, train.terms))
    found = [result.mask for result in annotator.annotate(test.images)]
    right = np.mean([np.mean(torch.as_tensor(a).cpu().numpy() == b) for a, b in zip(found, test.masks)])
    row("`Annotator` with its mask head, on mosaics", duration(seconds), f"{right:.1%} of pixels")


def _learner(clock: Clock, name: str) -> None:
    train, test = composed_slides(96, 16, 32, 1), composed_slides(100, 16, 32, 1000)
    model = getattr(torchmil, name)(device=clock.device)
    seconds = clock.once(lambda: model.fit(*train))
    row(f"`{name}`, on composed slides", duration(seconds), f"{model.score(*test):.1%} of slides")


def fits(clock: Clock) -> None:
    """A fit with the mask head, and the learners that train by steps. It needs no data."""
    heading("First fits in a process", "Fit", "Time", "Right")
    _masks(clock)
    for name in ("GPMIL", *NAMES):
        _learner(clock, name)
