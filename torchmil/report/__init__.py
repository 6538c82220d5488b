"""Pictures and files made from annotations."""

from torchmil.annotator.annotation import heat_map, overlay
from torchmil.report.html_report import Report
from torchmil.report.outputs import write_folds
from torchmil.report.plots import kaplan_meier, training_curves

__all__ = ["Report", "heat_map", "kaplan_meier", "overlay", "training_curves", "write_folds"]
