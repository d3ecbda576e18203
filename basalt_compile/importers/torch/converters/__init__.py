"""A module for each family of ATen operators. The registry imports them all."""
