"""Many named models, each in a process of its own."""
