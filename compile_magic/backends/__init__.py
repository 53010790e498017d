"""The ways to run a step, behind one protocol."""
