"""The CPU back end, in Numba.

Each output element is summed in one fixed order, whatever else is in the batch. So a row has the
same bits alone, among others, and however its prompt was cut into chunks.

`backend` is the operations, and `dit` adds those of a diffusion transformer. They launch `kernels`,
which `runtime` compiles and runs on all cores. `vector` and `tile` emit the kernels' SIMD code, and
`packing` lays out weights.
"""
