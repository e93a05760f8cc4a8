"""Tuning a solved model's steps by gradient, against the original's predictions."""
