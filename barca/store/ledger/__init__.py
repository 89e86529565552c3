"""The ledger: every run and result in LMDB, and its export to SQLite."""
