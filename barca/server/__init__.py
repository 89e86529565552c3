"""`barca serve`. This process opens no ledger and runs no user code: it sends commands to runners."""
