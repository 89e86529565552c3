"""Decide what has to run: source to graph to hashes to a plan. No Ray, no writes, no imports of user code.

declarations/        read the decorators into `nodes`
analysis/            find the code that each step depends on
graph, wiring        link and validate the nodes
hashing              every digest that decides a cache hit
scope, selection     the nodes and partition keys that a command covers
key_mapping          the keys that `window`, `previous` and `pick` read, with `key_order` and `needed_keys`
kept_keys            the keys that stay after their source stops listing them
staleness            the rules for whether a stored result can be reused
observed, changes    fingerprints of the files and variables that steps use, and what changed in them
plan, node_state     the state machine that a run drives
planning             `make_plan`, the entry point
records              what the ledger stores, read through `cache_reader`
"""
