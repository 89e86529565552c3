"""The client of a `barca serve`: HTTP requests, following a run there, and sharing results with a team."""
