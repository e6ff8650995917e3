"""Devices, processes, sizes and interruptions."""
