"""From instance scores to masks, areas and outlines.

A `MaskModel` gives each cell of a picture its scores. It learns from the ``lessons``, and its network is
the ``head``. An image's scores make a `PictureMap`, and a slide's a `SlideMap`. Those two answer to the same
names: ``picture_shape``, ``mask``, ``full_mask``, ``term_map``, ``shares``, ``area``, ``tissue_mm2``,
``outlines`` and ``covered_by``.
"""
