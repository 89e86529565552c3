"""Carrying a plan out on Ray: admission, fusion, tasks in flight and what workers report."""
