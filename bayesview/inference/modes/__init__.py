"""Starting points and optimizers for the modes over poses."""
