"""Commands that run here against a server's ledger. `barca.store.team` has the records' side of it.

place     where each side keeps its results, which must be the same
sharing   `get`, `run` and `accept`: looking the team's results up first
posting   and sending the run afterwards
status    the server's answers, with what this machine has
results   the server's results, for `barca sql`
"""
