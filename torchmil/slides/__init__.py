"""Tissue, tilings and stains, as plain arrays. Files are read in `torchmil.io.slides`."""
