"""ONNX operators in terms of primitives, a module for each family. The registry imports them all."""
