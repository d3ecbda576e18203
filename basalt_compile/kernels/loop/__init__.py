"""Elementwise chains and reductions."""
