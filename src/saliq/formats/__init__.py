"""The formats of checkpoints, one in each file. `registry` has them all."""
