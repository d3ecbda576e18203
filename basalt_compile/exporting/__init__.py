"""Ahead-of-time export: computations as a folder of C that needs no Python, no runtime library and no heap."""
