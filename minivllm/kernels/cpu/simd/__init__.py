"""What compiled kernels are built from: raw memory, a vector type and shared records."""
