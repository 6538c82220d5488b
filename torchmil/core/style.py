"""How results are shown everywhere: the colours of terms and of heat maps, and the headings of measures."""

import colorsys
import html
from collections.abc import Mapping

# A colour for each term, the same in every picture, mask and outline.

Color = tuple[int, int, int]

# The first ones stand out on H&E. None is green, which would read as healthy on a tumour.
_FIRST = (
    (255, 221, 0),
    (0, 229, 255),
    (255, 109, 0),
    (40, 90, 255),
    (140, 95, 30),
    (230, 20, 20),
    (255, 240, 190),
    (0, 115, 150),
)
# Each of these is the colour that is farthest, by CIEDE2000, from all before it.
_FURTHER = (
    *((255, 195, 255), (0, 150, 45), (120, 0, 75), (0, 255, 180)),
    *((255, 15, 150), (45, 75, 45), (150, 180, 255), (135, 105, 150)),
    *((255, 150, 150), (45, 60, 90), (105, 45, 30), (0, 165, 150)),
    *((165, 150, 60), (135, 210, 0), (210, 105, 255), (105, 0, 180)),
)
_PALETTE = _FIRST + _FURTHER
HEAT = ((0, 0, 4), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))  # evenly spaced, 0 to 1
SIGNED = ((20, 70, 190), (110, 165, 230), (240, 240, 240), (245, 140, 100), (200, 20, 30))  # lowers to raises


def term_color(column: int) -> Color:
    """A term's colour. After the first 24, the hue steps by the golden angle, in three tones."""
    if column < len(_PALETTE):
        return _PALETTE[column]
    tone = ((0.8, 1.0), (0.45, 1.0), (0.62, 0.75))[column % 3]
    red, green, blue = colorsys.hsv_to_rgb((0.5 + 0.381966 * column) % 1, *tone)
    return round(255 * red), round(255 * green), round(255 * blue)


def facts_table(caption: str, facts: Mapping[str, str]) -> str:
    """HTML for a notebook, in which users' text is neither markup nor mathematics."""
    line = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
    body = "".join(line.format(html.escape(name), html.escape(text)) for name, text in facts.items())
    return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>{body}</table>'


# What tables and reports call each measure, in the order in which they list them.

HEADINGS = {
    "positives": "true",
    "average_precision": "AP",
    "c_index": "C-index",
    "weighted_kappa": "weighted kappa",
    "spearman": "Spearman",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R2",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "map": "MAP",
    "roc_auc": "ROC AUC",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "top_k_precision": "top-k precision",
    "top_k_recall": "top-k recall",
    "top_k_f1": "top-k F1",
    "hamming_loss": "Hamming loss",
    "calibration_error": "calibration error",
    "brier": "Brier score",
    "coverage": "coverage",
    "interval_width": "interval width",
    "mean_set_size": "mean set size",
    "top_region_purity": "top-region purity",
    "pixel_accuracy": "pixel accuracy",
    "iou": "IoU",
    "miou": "mIoU",
    "dice": "Dice",
}
