"""Guess a sequence's next tokens, so that one step can check them all.

A draw depends only on its logits and on (seed, choice, position). So a guess is accepted if it is
the very token that is drawn at its position, and the reply is that of plain decoding.
"""
