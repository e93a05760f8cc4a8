"""`--fit`: the ways to store a model, and the memory in which an engine runs each."""
