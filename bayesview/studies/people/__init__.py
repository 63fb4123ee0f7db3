"""Psychophysical experiments: trials, psychometric functions, and comparison with observers."""
