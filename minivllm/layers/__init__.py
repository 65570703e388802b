"""The layers that models are made of. Each holds its weights, and computes through backend ops."""
