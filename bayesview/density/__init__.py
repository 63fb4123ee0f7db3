"""Densities of views given their poses, with the shape integrated out."""
