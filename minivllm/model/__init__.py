"""From a model's name to a forward pass: files, the table of architectures, and the decoder."""
