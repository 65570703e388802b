"""Conversations as prompts. A template declares nothing, so it is probed to learn what it does."""
