"""Rotations, contrasts and small linear algebra."""
