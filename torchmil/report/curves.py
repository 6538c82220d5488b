"""How training went, as a picture."""

import io
from collections.abc import Mapping, Sequence

from PIL import Image

from torchmil.errors import InputError

_TRAINING, _VALIDATION = "#1f6f8b", "#c2410c"


def training_curves(history: Sequence[Mapping[str, float]]) -> Image.Image:
    """Plot the loss against the step and, if there was a validation set, its loss and its score.

    Args:
        history: a learner's ``history_``. A dashed line marks the step that validation kept.

    >>> training_curves([{"step": 10, "loss": 0.7}, {"step": 20, "loss": 0.4}]).size
    (450, 270)
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not history:
        raise InputError("the history is empty: the learner does not iterate, or had nothing to learn")
    steps, validated = [entry["step"] for entry in history], "validation_loss" in history[0]
    figure = Figure(figsize=(5 + 4 * validated, 3), dpi=90, layout="constrained")
    panels = figure.subplots(1, 1 + validated, squeeze=False)[0]
    curves = [
        (0, "loss", _TRAINING),
        (0, "validation_loss", _VALIDATION),
        (1, "validation_score", _VALIDATION),
    ]
    for panel, key, color in curves if validated else curves[:1]:
        label = "training" if key == "loss" else "validation"
        panels[panel].plot(steps, [entry[key] for entry in history], ".-", color=color, label=label)
    for axes, name in zip(panels, ("loss", "validation score")):
        axes.set(xlabel="step" if "epoch" in history[0] else "round", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if validated:
            kept = min(history, key=lambda entry: entry["validation_loss"])["step"]
            axes.axvline(kept, color="0.6", linestyle="--", label="kept")
    panels[0].legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")
