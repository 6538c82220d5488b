"""The dense head: a small network that gives each cell of a picture a term or none, and its training."""
