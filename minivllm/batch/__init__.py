"""Offline batches: a JSONL file of requests or a spreadsheet in, and their results out."""
