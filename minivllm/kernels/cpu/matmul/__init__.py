"""Linear layers: `linear` schedules a microkernel from `tile`, `fixed_point` or `quantized`."""
