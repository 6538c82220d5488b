"""Regions to feature vectors."""
