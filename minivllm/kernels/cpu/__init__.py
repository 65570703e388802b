"""The `cpu` backend: Numba kernels whose results do not depend on the batch or the thread count.

Arithmetic is float32, and every sum runs in one fixed order. As with a ggml graph, the model's
calls are recorded (`backend`) and run later: a thread pool runs one table of operations for each
step (`runtime`). The kernels are in `matmul`, `attention` and `ops`, and are built from `simd`.
"""
