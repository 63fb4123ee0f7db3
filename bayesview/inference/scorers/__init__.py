"""log P(V | T) for pairs of targets and stored objects: one scorer for each kind of stored object."""
