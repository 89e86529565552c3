"""Source to graph to hashes to decisions. No Ray, no writes, no imports of user code."""
