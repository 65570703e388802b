"""Helpers that know nothing of inference."""
