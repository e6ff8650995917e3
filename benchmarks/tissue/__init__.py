"""Growth in 3-D, forecasts from images, and the mixture model."""
