"""Kernels that move data by indices, and those that ready another kernel's operand."""
