"""The back end for NVIDIA GPUs: cuBLAS for dense matmuls, Triton for the rest, CUDA graphs.

With TRITON_INTERPRET=1 the same kernels run on CPU tensors, slowly, which is how CI checks them.
"""
