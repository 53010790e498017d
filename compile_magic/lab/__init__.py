"""Try an edited kernel against the original, in a process that it is free to crash."""
