"""Where each term lies: from an input's cells to its one `ScoreMap`, and from that to masks and outlines.

`cells` describes a picture densely, the `head` scores each cell, and the `MaskModel` joins that with the
scores of the regions or tiles. `mask_training` fits them.
"""
