"""The one way to run a job in another process, which may hang or die."""
