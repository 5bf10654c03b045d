"""The networks that a runner drives: our native decoder, and those of transformers."""
