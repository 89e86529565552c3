"""What Barca keeps on disk: the ledger, artifacts and the formats of values."""
