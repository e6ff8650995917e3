"""Tumor sub-regions and their features, from 3-D arrays. Nothing here reads a file."""
