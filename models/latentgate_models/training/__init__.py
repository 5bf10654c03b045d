"""The recipe for the `demo` checkpoint: CLIP, then a VAE, then a flow-matching DiT."""
