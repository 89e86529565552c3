"""Sinks: copies of a node's current result, at paths that the user names.

updater      the sinks of one run: takes the plan's requests and reports back
ownership    refusing to write another environment's sinks
writer       one sink: which keys to write, keep or remove
manifest     the files that Barca has written to a sink
failures     the keys that could not be written, for `barca status`
naming       the path of each partition key
rendering    turning an artifact into staged files
destination  putting staged files into a local folder
buckets      the same for an object store
"""
