"""Speculative decoding in the scheduler: which sequences get draft tokens, and how many."""
