"""What tpukit knows about each device, and connecting to one."""
