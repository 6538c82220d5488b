"""Pictures and files made from annotations."""

from torchmil.report.html_report import Report
from torchmil.report.overlays import heat_map, overlay

__all__ = ["Report", "heat_map", "overlay"]
