"""Sending finished runs to monitoring services."""
