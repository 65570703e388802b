"""The operations that the decoder is written in, and a backend for each kind of device."""
