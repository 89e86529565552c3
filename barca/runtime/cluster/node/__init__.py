"""What a worker does on its node: calling the run, copying the project, and keeping steps to the copy."""
