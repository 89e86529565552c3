"""A run whose workers are on the nodes of an existing Ray cluster, with no filesystem in common.

The dispatcher and the executor are those of a local run. `head` gives the first a pool whose workers
are reached over TCP, and `node` gives the second a copy of the project and its inputs.
"""
