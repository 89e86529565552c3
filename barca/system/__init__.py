"""Small wrappers over the operating system: file locks, processes and timing."""
