"""Record a forward pass as a table of operations, and run it on a thread pool."""
