"""Small wrappers over the operating system: locks, permissions, processes, limits, logging and timing."""
