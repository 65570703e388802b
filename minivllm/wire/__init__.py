"""What travels between the processes, and how: messages, sockets, the stage loop and the tap."""
