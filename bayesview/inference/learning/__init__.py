"""Estimation of the settings that a world leaves open."""
