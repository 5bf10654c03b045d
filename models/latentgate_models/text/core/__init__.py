"""The scheduler and the KV cache's bookkeeping. Nothing here holds a tensor."""
