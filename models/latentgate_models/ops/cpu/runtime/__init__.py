"""Compiles kernels, gives them memory, and runs them on all cores."""
