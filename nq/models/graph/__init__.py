"""A transformer block's forward and backward passes."""
