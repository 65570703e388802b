"""Matmul with quantized weights. Each kind of weight gets a kernel, compiled on first use."""
