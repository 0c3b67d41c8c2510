"""The only package that knows a model library: its blocks, heads and token layouts."""
