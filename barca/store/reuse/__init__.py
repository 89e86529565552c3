"""Taking another environment's results, for `--reuse`.

sources  that environment's records: its ledger on this disk, its backups, or a copy of its server's
results  offering those to a plan, and making the ones that it takes this environment's own

A plan asks only about the steps that it would otherwise run, and checks each record as it does its own.
"""
