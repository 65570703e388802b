"""Kernels that work on one row at a time: embedding, norms, logits and sampling."""
