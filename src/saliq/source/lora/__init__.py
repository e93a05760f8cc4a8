"""Merging a peft adapter into the source."""
