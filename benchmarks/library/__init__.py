"""Checks of the installed package and of its pages."""
