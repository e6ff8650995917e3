"""Statistics that take no Problem."""
