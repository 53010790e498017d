"""The method, and the sweep and the tuner on top of it."""
