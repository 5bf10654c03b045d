"""Pooling models: embeddings and reranking scores, as sentence-transformers computes them."""
