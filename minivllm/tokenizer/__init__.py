"""Text to ids and ids to text: two processes, so that a long prompt never stalls a stream."""
