"""Observers: scikit-learn classifiers from views, or their similarities, to objects."""
