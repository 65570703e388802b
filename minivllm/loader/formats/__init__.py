"""Checkpoint formats. Each finds its files, and reads them as a `WeightSource`."""
