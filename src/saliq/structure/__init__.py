"""Finding a model's blocks and scale groups by running it."""
