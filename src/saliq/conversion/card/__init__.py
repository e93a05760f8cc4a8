"""Model cards: the `README.md` that the Hub shows, with the metadata at its top."""
