"""Modules whose weights stay packed."""
