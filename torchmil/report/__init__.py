"""Pictures and files made from annotations."""

from torchmil.annotation import heat_map, overlay
from torchmil.report.curves import training_curves
from torchmil.report.folds import write_folds
from torchmil.report.html_report import Report

__all__ = ["Report", "heat_map", "overlay", "training_curves", "write_folds"]
