"""One ledger for a team: results travel between a server's ledger and its clients'.

    wire       what they send each other
    checking   refusing what is not well-formed, or points outside the project
    bundling   records with their evidence, ready to travel
    intake     entering such records into a ledger
    listing    the server: what a client has not seen yet
    receiving  the server: recording a client's run
    replica    the client: its copy of the team's records, as the planner sees it
    outbox     the client: its runs that the server has yet to record

A client plans against its own ledger, into which it has copied the team's candidate records. So
evidence is checked where the step would run, by the code that checks any other record, and a run
that has begun needs no server.
"""
