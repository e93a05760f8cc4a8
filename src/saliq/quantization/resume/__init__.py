"""What a run keeps, so that it can go on after a crash."""
