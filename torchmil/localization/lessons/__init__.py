"""Turn training inputs, with their terms and any outlines, into what a `MaskModel` learns from."""
