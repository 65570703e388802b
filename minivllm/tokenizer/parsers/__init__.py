"""Find reasoning and tool calls in a reply, as its text streams."""
