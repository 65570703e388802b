"""The transformers backend: its layers around our paged attention, for any other family."""
