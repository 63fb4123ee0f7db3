"""The records that readers, worlds and observers exchange."""
