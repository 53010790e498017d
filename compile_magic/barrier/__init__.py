"""Keep the repeats from changing anything outside the process. Start at ``standing.py``."""
