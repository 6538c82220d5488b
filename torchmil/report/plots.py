"""Plots of training, of each term's results, and of outcomes."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from torchmil.core.errors import InputError
from torchmil.core.types import Record
from torchmil.tasks.measures import BINS, confidence_bins

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# How training went, as a picture.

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
        axes.set(title=name.capitalize(), xlabel="step" if "epoch" in history[0] else "round", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if validated:
            kept = min(history, key=lambda entry: entry["validation_loss"])["step"]
            axes.axvline(kept, color="0.6", linestyle="--", label="kept")
    panels[0].legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")


# Plots of one term's results. They hold no user's text, so none can turn into markup.

_INK = "#1f6f8b"


class TermPlots:
    """A precision-recall curve beside a reliability diagram. One figure is redrawn for all terms."""

    def __init__(self) -> None:
        from matplotlib.figure import Figure

        self.figure = Figure(figsize=(5.4, 2.6), dpi=90)
        self.figure.subplots_adjust(0.1, 0.18, 0.98, 0.97, wspace=0.3)
        left, right = self.figure.subplots(1, 2)
        for axes, x, y in ((left, "recall", "precision"), (right, "confidence", "share that is true")):
            axes.set(xlabel=x, xlim=(-0.04, 1.04), xticks=(0, 0.5, 1))
            axes.set(ylabel=y, ylim=(-0.04, 1.04), yticks=(0, 0.5, 1))
            axes.spines[["top", "right"]].set_visible(False)
        right.plot([0, 1], [0, 1], color="0.75", linestyle="--")
        (self.curve,) = left.plot([], [], color=_INK, drawstyle="steps-post")
        (self.chosen,) = left.plot([], [], "o", color="#c2410c")
        self.bins = right.scatter([], [], color=_INK, zorder=3)

    def draw(self, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray) -> bytes:
        """A PNG. The dot marks the decisions that were made; a bin's area grows with its images."""
        from sklearn.metrics import precision_recall_curve

        precision, recall, _ = precision_recall_curve(truth, confidence)
        hits = truth @ predicted
        claimed = predicted.sum()
        self.curve.set_data(recall, precision)
        self.chosen.set_data([hits / truth.sum()], [hits / claimed if claimed else 1])
        bins = confidence_bins(confidence)
        count, stated, true = (np.bincount(bins, weights, BINS) for weights in (None, confidence, truth))
        used = count > 0
        self.bins.set_offsets(np.stack([stated, true], 1)[used] / count[used, None])
        self.bins.set_sizes(8 + 110 * np.sqrt(count[used] / count.sum()))
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png")
        return buffer.getvalue()


# Plots of survival and of numbers.

_COLOURS = {"low": "#2166ac", "high": "#b2182b"}


def kaplan_meier(scores: Record) -> Figure:
    """The survival of the low and the high risks, with ticks for censoring and the numbers at risk.

    Args:
        scores: what ``evaluation.summarize`` gave for survival, or a row of ``evaluation.compare``.

    Example::

        kaplan_meier(compare("features", labels)[0]).savefig("survival.pdf")
    """
    from matplotlib.figure import Figure

    if "risk_groups" not in scores:
        raise InputError("Kaplan-Meier curves are for survival, and these scores are of another task")
    groups = scores["risk_groups"]
    figure = Figure((6, 4.4), layout="constrained")
    axes, table = figure.subplots(2, 1, sharex=True, height_ratios=(6, 1))
    for name, group in groups.items():
        _draw_curve(axes, group, name)
    p = scores["log_rank_p"]
    unit = scores.get("time_unit")
    axes.legend(loc="best", frameon=False, title=None if p is None else f"log-rank p = {p:.2g}")
    axes.set(
        title="Survival by risk group",
        xlabel="Time" if unit is None else f"Time in {unit}",
        ylabel="Share without an event",
        ylim=(0, 1.03),
    )
    axes.tick_params(labelbottom=True)
    axes.spines[["top", "right"]].set_visible(False)
    ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= axes.get_xlim()[1]]
    for row, (name, group) in enumerate(groups.items()):
        counts = np.append(group["at_risk"], 0)[np.searchsorted(group["times"], ticks)]
        for tick, count in zip(ticks, counts):
            table.text(tick, row, str(count), ha="center", va="center", color=_COLOURS[name])
    table.set(ylim=(len(groups) - 0.5, -0.5), ylabel="At risk", yticks=[], frame_on=False)
    table.tick_params(bottom=False, labelbottom=False)
    return figure


def _draw_curve(axes: Axes, group: Record, name: str) -> None:
    times = np.array([0, *group["times"]])
    survival = np.array([1, *group["survival"]])
    label = f"{name} risk: {group['events']} events among {group['images']} patients"
    axes.step(times, survival, where="post", color=_COLOURS[name], label=label)
    censored = np.flatnonzero(np.diff(survival) == 0) + 1
    axes.plot(times[censored], survival[censored], "|", color=_COLOURS[name], markersize=5, alpha=0.6)


def predicted_against_true(truth: np.ndarray, found: np.ndarray) -> Figure:
    """A dot for each bag, and the line on which they would lie without any error."""
    from matplotlib.figure import Figure

    figure = Figure((4.4, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.scatter(truth, found, s=14, color=_COLOURS["low"], alpha=0.6, linewidths=0)
    ends = np.nanmin(truth), np.nanmax(truth)
    axes.plot(ends, ends, color="0.7", linestyle="--")
    axes.set(xlabel="True", ylabel="Predicted")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
