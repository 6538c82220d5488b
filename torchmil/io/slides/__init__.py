"""Whole slides: their files, their tissue, their tiles and their stains."""
