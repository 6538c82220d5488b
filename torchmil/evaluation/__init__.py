"""Metrics and cross-validation."""

from torchmil.evaluation.comparison import compare
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.suggestion import Suggestion, suggest
from torchmil.evaluation.summary import summarize
from torchmil.evaluation.trials import Comparison
from torchmil.tasks.measures import score_classes, score_terms

__all__ = [
    "Comparison",
    "MaskScorer",
    "Suggestion",
    "compare",
    "score_classes",
    "score_terms",
    "suggest",
    "summarize",
]
