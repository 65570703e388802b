"""Snapshots of the prefix cache: their file format, their store, and copying blocks."""
