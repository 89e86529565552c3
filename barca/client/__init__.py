"""Asking a `barca serve`: the requests, following a run there, and which answers this machine adds to."""
