"""Paged attention, and the layout of the KV pool that it reads."""
