"""Array types, devices, compilation, batching and threads."""
