"""A Gibbs sampler for the hierarchical changepoint model."""
