"""The scores and plots of the inputs whose truth is known."""

import io
from typing import Any

import numpy as np

from torchmil.annotator.model import Model
from torchmil.evaluation.summary import summarize, summarize_answers
from torchmil.measures.weighted import Answers, is_called
from torchmil.report.outcome_plots import kaplan_meier, predicted_against_true
from torchmil.report.page.destinations import data_address
from torchmil.report.page.term_plots import TermPlots

Scores = dict[str, Any]


def results(
    model: Model, truth: np.ndarray, confidence: np.ndarray, predicted: np.ndarray, scores: Scores | None
) -> Scores:
    """The ``scores``, which are worked out if there are none yet, and the addresses of their plots."""
    if model.kind.is_outcome:
        return _of_outcome(model, truth, confidence, scores)
    scores = scores or summarize(
        truth, confidence, model.terms_, predicted, task=model.task_, top_k=model.top_k
    )
    plots = TermPlots()
    pictures = {}
    for t, (term, row) in enumerate(scores["per_term"].items()):
        known = ~np.isnan(truth[:, t] + confidence[:, t])
        if row["roc_auc"] is not None:
            drawn = plots.draw(truth[known, t], confidence[known, t], predicted[known, t])
            pictures[term] = data_address(drawn, "png")
    return scores | {"plots": pictures}


def _of_outcome(model: Model, truth: np.ndarray, values: np.ndarray, scores: Scores | None) -> Scores:
    task = model.kind
    scores = scores or summarize_answers(task, Answers(truth, values, model.verdicts(values)), model.terms_)
    if "confusion_matrix" in scores:
        return scores
    called = is_called(values)
    figure = (
        kaplan_meier(scores)
        if "risk_groups" in scores
        else predicted_against_true(truth[called], values[called])
    )
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return scores | {"outcome_plot": data_address(picture.getvalue(), "png")}
