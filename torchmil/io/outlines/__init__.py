"""Masks and outlines, as people draw them."""
