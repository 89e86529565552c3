"""Everything that Barca stores, here and remotely. Each part imports only those listed before it.

values      the formats in which results are written
packs       files that hold many small results each
artifacts   the files that hold results
ledger      every run and result, in LMDB, and its export to SQLite
disk_usage  an estimate of the size of `.barca/`
remote      a copy of the artifacts in a bucket or a shared directory
eviction    keeping `.barca/` under its size limit
backups     copies of the export, and restoring a ledger from one
sinks       copies of current results at paths that the user names
team        sharing records between a server's ledger and its clients'
cache       the planner's view of all this
"""
