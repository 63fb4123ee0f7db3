"""Integrals over pose and shape, and the posteriors that they define."""
