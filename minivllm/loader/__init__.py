"""Get a model's files, describe them in a manifest, and read their weights."""
