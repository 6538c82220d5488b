"""Whole slides: one interface over OpenSlide, tifffile and flat images."""
