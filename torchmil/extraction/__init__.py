"""Images and slides to bags."""
