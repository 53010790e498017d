"""A step: what to compile, how to run it once, and how to reset it."""
