"""`difftumor growth`."""
