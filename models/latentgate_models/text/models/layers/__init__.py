"""Layers that replace those of a transformers network, and run on our operations."""
