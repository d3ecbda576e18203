"""`quantize`: from a graph in floats to one with narrow weights and, given data, 8-bit activations."""

from basalt_compile.quantizing.quantizer import QuantizedGraph, quantize
from basalt_compile.quantizing.report import Report, Row

__all__ = ["QuantizedGraph", "Report", "Row", "quantize"]
