"""Measurements of speed, accuracy and calibration: one package per study, one module per topic.

A module's docstring gives its title and method, and its `run()` yields `harness.Row`s.
"""
