"""Text diffusion: a block of tokens is refined all at once, step by step, and then settles."""
