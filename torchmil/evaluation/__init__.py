"""Metrics and cross-validation."""

from torchmil.evaluation.comparison import Comparison, compare
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.metrics import score_classes, score_terms
from torchmil.evaluation.summary import summarize

__all__ = ["Comparison", "MaskScorer", "compare", "score_classes", "score_terms", "summarize"]
