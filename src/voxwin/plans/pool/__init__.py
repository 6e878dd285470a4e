"""Plans for pooling, and for gathers and scatters by argmax index."""
