"""Randomized calls of the primitives, each checked against the reference."""
