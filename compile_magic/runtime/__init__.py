"""What any layer may need of the process: devices, interrupts, ranks, progress and files."""
