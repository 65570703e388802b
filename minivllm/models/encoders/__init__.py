"""Models whose attention looks in both directions. They keep no cache, and give no logits."""
