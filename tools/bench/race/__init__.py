"""Times tpukit and its peers in turn on the CPU, on the same examples."""
