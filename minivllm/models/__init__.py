"""A file for each model family that runs on our kernels, and transformers for all others."""
