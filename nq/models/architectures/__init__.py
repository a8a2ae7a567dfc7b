"""The supported model families, and their hyperparameters."""
