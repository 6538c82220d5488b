"""What the head learns from."""

from typing import NamedTuple

from torch import Tensor


class Examples(NamedTuple):
    """Pictures of one size, and what is known of their cells. The K columns are the terms, and then none.

    Attributes:
        pixels: ``(N, 3, H, W)``, as uint8 when stored and in 0..1 within a batch.
        maps: ``(N, C, h, w)`` from a backbone. Without one, C is 0.
        allowed: ``(N, K, h, w)``: 1 for each column that the picture's labels permit.
        teacher: ``(N, K, h, w)``: the probabilities that the regions give, or zeros where they give none.
        outlines: ``(N, K, h, w)``: the true shares of the columns, or zeros where nothing is outlined.
        required: ``(N, K)``: 1 for each term that has to be somewhere in the picture.
    """

    pixels: Tensor
    maps: Tensor
    allowed: Tensor
    teacher: Tensor
    outlines: Tensor
    required: Tensor

    @property
    def grids(self) -> tuple[Tensor, ...]:
        """The members that lie over the picture, which is all but the last."""
        return self[:-1]


class Lesson(NamedTuple):
    """Examples, and how to learn from them.

    Attributes:
        teacher_weight: of the regions' answers in the loss, until the head first revises them.
        teacher_power: to which those answers are raised in each revision, where the head's own count once.
        paint_glass: whether glass may be painted on the pictures, to teach none.
    """

    examples: Examples
    teacher_weight: float
    teacher_power: float
    paint_glass: bool
