"""Products, and what is fused after them. passes/products.py has chosen the method."""
