"""All that knows transformers' insides."""
