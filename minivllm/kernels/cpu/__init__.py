"""The `cpu` backend: Numba kernels whose results do not depend on the batch or the threads.

Arithmetic is float32, and every sum runs in one fixed order. The decoder's calls are recorded
once as a table of operations (`backend`), which a team of threads runs for each step (`program`).
"""
