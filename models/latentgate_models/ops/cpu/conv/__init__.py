"""3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

`backend` is the operations, `kernels` what they launch, and `transforms` emits their SIMD code.
"""
