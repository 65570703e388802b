"""The gRPC server, which `minivllm.proto` describes."""
