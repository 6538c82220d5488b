"""From instance scores to masks, areas and outlines.

An image has a `Localizer` and a slide has a `SlideMap`. They answer to the same names: ``picture_shape``,
``mask``, ``full_mask``, ``term_map``, ``shares``, ``area``, ``tissue_mm2``, ``outlines`` and ``covered_by``.
"""
