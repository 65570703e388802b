"""What changes a sequence's logits before sampling: penalties, biases and grammars."""
