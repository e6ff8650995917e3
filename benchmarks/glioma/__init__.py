"""The 13 glioma models and OPAL."""
