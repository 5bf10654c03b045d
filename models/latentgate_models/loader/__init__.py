"""Finds checkpoints and adapters, and reads their files."""
