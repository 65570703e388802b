"""Measure any server that has OpenAI's completions or chat route."""
