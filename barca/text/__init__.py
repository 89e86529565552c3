"""Formatting counts, times and tables, and making text safe to show."""
