"""The matmuls that cuBLAS does not have: of a few rows, quantized, batch-invariant, of experts."""
