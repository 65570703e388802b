"""What callers may ask and what they get back, apart from any protocol.

HTTP, gRPC, `minivllm batch` and the Python API all check requests and gather replies here.
"""
