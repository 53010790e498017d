"""From ``Measurements`` to a report. It imports no torch, and runs none of the user's code."""
