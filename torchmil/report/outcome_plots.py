"""Plots of survival and of numbers."""

from typing import TYPE_CHECKING, Any

import numpy as np

from torchmil.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = {"low": "#2166ac", "high": "#b2182b"}


def kaplan_meier(scores: dict[str, Any]) -> "Figure":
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
    axes.legend(loc="best", frameon=False, title=None if p is None else f"log-rank p = {p:.2g}")
    axes.set(xlabel="Time", ylabel="Share without an event", ylim=(0, 1.03))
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


def _draw_curve(axes: Any, group: dict[str, Any], name: str) -> None:
    times = np.array([0, *group["times"]])
    survival = np.array([1, *group["survival"]])
    label = f"{name} risk: {group['events']} events among {group['images']}"
    axes.step(times, survival, where="post", color=_COLOURS[name], label=label)
    censored = np.flatnonzero(np.diff(survival) == 0) + 1
    axes.plot(times[censored], survival[censored], "|", color=_COLOURS[name], markersize=5, alpha=0.6)


def predicted_against_true(truth: np.ndarray, found: np.ndarray) -> "Figure":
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
