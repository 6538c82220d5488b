"""Join the stages: images to regions to bags to terms and masks."""
