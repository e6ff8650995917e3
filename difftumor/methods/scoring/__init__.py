"""Special methods for many small populations at once, as a back-test needs them."""
