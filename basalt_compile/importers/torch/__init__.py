"""PyTorch models as graphs, from the ATen operators that `torch.export` and `torch.compile` record."""
