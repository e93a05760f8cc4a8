"""One forward pass for a batch of sequences."""
