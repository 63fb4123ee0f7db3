"""Inference in a `PopulationWorld`: individuals of one species that deform between views."""
