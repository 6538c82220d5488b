"""Metrics and cross-validation."""

from torchmil.evaluation.comparison import compare
from torchmil.evaluation.masks import MaskScorer
from torchmil.evaluation.metrics import score_terms

__all__ = ["MaskScorer", "compare", "score_terms"]
