"""Models outside our table, run on transformers' own layers with our paged attention."""
