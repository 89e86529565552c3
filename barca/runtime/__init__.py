"""Running steps on Ray: dispatch, workers and the resident engine."""
