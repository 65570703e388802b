"""The worker: it holds a model and its KV pool, and runs the steps that the scheduler sends."""
