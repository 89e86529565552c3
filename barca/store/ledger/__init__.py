"""The ledger, which records every run and result, with its locks, retention and export to SQLite."""
