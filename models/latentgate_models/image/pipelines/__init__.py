"""Checkpoints with no family of ours, run by their own diffusers pipeline."""
