"""Inference for a HierarchicalModel, with the subjects integrated out."""
