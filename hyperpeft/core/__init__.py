"""Adding adapters to a model, and managing them."""
