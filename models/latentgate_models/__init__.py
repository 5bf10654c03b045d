"""Engines for text and image models, behind the interface in `contract`."""
