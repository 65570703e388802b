"""The frontend speaks HTTP. It validates and streams; it never tokenizes or imports torch."""
