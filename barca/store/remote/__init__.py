"""The remote store: a copy of the artifacts in a bucket or a directory.

connections   requests to any URL, with the caller's credentials, retries and a timeout
catalog       what the store has confirmed, kept in the ledger
packs         many small artifacts in one object
downloads     fetching artifacts
read_through  which artifacts a plan has to fetch
uploads       finding what is pending, and uploading it
blocks        digests of the parts of a large table
ranges        reading such parts, through a cache
links         signed URLs

None of these imports fsspec until the first request.
"""
