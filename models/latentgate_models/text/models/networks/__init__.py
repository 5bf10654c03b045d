"""transformers' networks: the ways to batch one, and the check that picks among them."""
