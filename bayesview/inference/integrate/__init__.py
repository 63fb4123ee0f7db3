"""Integrators, from the cheapest to the most general."""
