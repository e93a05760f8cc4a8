"""Products in C."""
