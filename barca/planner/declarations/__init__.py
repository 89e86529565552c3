"""From decorators to nodes: finding the files, and reading and checking each argument."""
