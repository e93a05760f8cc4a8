"""Gradients: which errors the model feels."""
