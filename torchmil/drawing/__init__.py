"""Annotations as pictures."""
