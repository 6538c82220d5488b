"""Image files, and masks."""
