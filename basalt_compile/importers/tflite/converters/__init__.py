"""A converter for each operator, in families."""
