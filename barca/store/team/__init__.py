"""One ledger for a team: records travel between a server's ledger and its clients'.

wire     the messages that they exchange
bundles  building, checking and importing a set of records
server   listing what a client has not seen, and recording a client's run
replica  a client's copy of the team's records, as the planner sees it
outbox   a client's runs that the server has yet to record

A client plans against its own ledger, into which it has copied the team's candidate records. So a
record's observed dependencies are checked where the step would run, by the code that checks any other
record, and a run that has begun needs no server.
"""
