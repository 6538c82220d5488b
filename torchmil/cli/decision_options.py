"""The options that say how a fitted model turns confidences into answers."""

from typing import Annotated

from typer import Option

TopK = Annotated[
    int | None,
    Option(min=1, metavar="K", help="Give each image its K best terms, whatever the thresholds."),
]
Coverage = Annotated[
    float | None,
    Option(metavar="P", help="Also give each image a set that holds this share of the truth, such as 0.9."),
]
