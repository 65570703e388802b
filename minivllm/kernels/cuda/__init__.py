"""The `cuda` backend: Triton kernels around cuBLAS, replayed as CUDA graphs.

A launch's grid and arguments depend only on the number of rows. Everything else about a step is
read from one buffer on the device (`inputs`), so a graph serves any batch that fits its bucket.
"""
