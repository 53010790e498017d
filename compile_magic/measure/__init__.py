"""Timing, statistics and profiles, which end as ``Measurements``."""
