"""Nodes, their dtypes, sizes and shapes, and walks over them."""
