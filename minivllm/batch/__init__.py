"""Offline batches: a JSONL file of requests in, and a JSONL file of results out."""
