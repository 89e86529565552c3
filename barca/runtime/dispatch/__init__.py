"""Executing a plan on Ray. `dispatcher` decides, `effects` and a pool do the I/O, and `driver` loops."""
