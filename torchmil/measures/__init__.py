"""How well answers match the truth: as plain scores, and for many resamples at once."""
