"""Models, one family to a file. No inference."""
