"""Propose draft tokens for a sequence, so that one step can verify them all.

A sample depends only on its logits and on (seed, choice, position). So a draft token is accepted if
it is the very token that is sampled at its position, and the reply is that of plain decoding.
"""
