"""Backups: copies of the export, in `.barca/backups/` and in the remote store.

names    what a backup is called, its sidecar, and which ones are kept
taking   making and sending one, and how often
finding  listing them, and bringing one back
"""
