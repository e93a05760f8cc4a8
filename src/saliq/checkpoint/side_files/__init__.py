"""The files that go with a model's weights."""
