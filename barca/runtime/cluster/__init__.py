"""Running on the nodes of an existing Ray cluster, which share no filesystem.

The dispatcher and the executor are those of a local run. `head` gives the dispatcher a pool whose workers
are reached over TCP, and `node` gives the executor a copy of the project and its inputs.
"""
