"""From region scores to masks, areas and outlines."""
