"""Watch the messages between a server's processes, live or from a recording."""
