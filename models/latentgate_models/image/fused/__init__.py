"""Transformers whose blocks run on the CPU kernels, over all passes' tokens with no padding.

They call the linear layers of diffusers' module, so packed weights and adapters act as usual.
"""
