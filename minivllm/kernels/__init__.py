"""The operations that models are written in, and a backend for each kind of device."""
