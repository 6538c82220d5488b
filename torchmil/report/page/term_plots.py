"""Plots of one term's results. They hold no user's text, so none can turn into markup."""

import io

import numpy as np

from torchmil.measures.weighted import BINS, confidence_bins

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
