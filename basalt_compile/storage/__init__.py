"""Saved models, below the level of tensors: the archive, nodes as JSON, and the checks on what is read."""
