"""A file for each API. Its endpoints turn bodies into requests, and results into bytes."""
