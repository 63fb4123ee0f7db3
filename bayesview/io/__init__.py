"""Readers and writers for landmark, image and table files."""

from bayesview.data.views import Views
from bayesview.io.datasets import read_coil, read_eth80
from bayesview.io.images import Images, read_images
from bayesview.io.landmarks import read_shapes, read_views

__all__ = ["Images", "Views", "read_coil", "read_eth80", "read_images", "read_shapes", "read_views"]
