"""The parts of `gpu_check.py`. Each is a program whose last line of output is JSON."""
