"""Which layer gets which scheme, and in which format."""
