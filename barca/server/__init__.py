"""`barca serve`. This process opens no ledger and runs no user code: it puts questions to runners."""
