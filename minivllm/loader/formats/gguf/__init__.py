"""llama.cpp's format: one file with the weights, the config and the tokenizer."""
