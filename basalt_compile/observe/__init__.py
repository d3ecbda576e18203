"""Watching programs run: profiles, the table of metrics, and the report of a function."""
