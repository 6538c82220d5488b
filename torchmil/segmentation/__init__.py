"""Images to regions."""
