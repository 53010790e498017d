"""The check: whether the compiled code does what eager does."""
