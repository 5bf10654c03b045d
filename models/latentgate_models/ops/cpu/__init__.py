"""The CPU back end, in Numba.

Each output element is summed in one fixed order, whatever else is in the batch. So a row has the
same bits alone, among others, and however its prompt was cut into chunks.

`vector` and `tile` emit the SIMD code, `program` runs kernels on all cores, `packing` lays out
weights, and `backend` is the operations. The other modules are the kernels.
"""
