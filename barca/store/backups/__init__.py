"""Backups: copies of the export, in `.barca/backups/` and in the remote store.

names      what a backup is called, its sidecar, and which ones are kept
create     taking and uploading one, and how often
automatic  the export and the backup at the end of a command
restore    listing backups, and replacing the ledger with one
"""
