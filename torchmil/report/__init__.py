"""Pictures and files made from annotations."""

from torchmil.annotation import heat_map, overlay
from torchmil.report.curves import training_curves
from torchmil.report.folds import write_folds
from torchmil.report.html_report import Report
from torchmil.report.outcome_plots import kaplan_meier

__all__ = ["Report", "heat_map", "kaplan_meier", "overlay", "training_curves", "write_folds"]
