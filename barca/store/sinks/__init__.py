"""Sinks: copies of a node's current result, in places that the user names.

`naming` gives each key its path, `rendering` turns an artifact into staged files, a `Place` puts
them where they belong, and a `Mirror` remembers what is there (`entries`), so that only what differs
is written. `ownership` says which environment may write, and makes its runs take turns.
"""
