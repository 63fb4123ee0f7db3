"""Inference in a world that is a NumPyro program."""
