"""One step, measured and checked; the sweep; the history of runs."""
