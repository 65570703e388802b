"""Matrix products with packed weights: 16-bit, fixed-point and quantized."""
