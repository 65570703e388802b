"""The `reference` backend: plain torch, for checking the others and for devices they lack."""
