"""The float model, changed as it is read."""
