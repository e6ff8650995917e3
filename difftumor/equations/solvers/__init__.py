"""Grids, fluxes, time steppers and elasticity. No biology."""
