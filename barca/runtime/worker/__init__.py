"""The code that runs inside a Ray worker."""
