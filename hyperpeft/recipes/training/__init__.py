"""Model construction, the training loop and the run directory."""
