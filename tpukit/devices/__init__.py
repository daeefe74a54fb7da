"""What tpukit knows about each device, and which framework drives it."""
