"""What users hold: tensors, graphs, functions and sessions. Everything beneath sees only nodes."""
