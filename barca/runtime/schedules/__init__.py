"""Schedules apart from the server: when each fires, and what the ledger says about them."""
