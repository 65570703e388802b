"""The KV cache as the scheduler sees it: block ids and block hashes, never tensors."""
