"""Matmuls on quantized weights, which stay packed in memory and are unpacked in registers.

`layout` says where a panel's bytes are, and `packing` puts them there. `rows` rounds activations to
int8, `tile` multiplies the two, and `instructions` has what differs between CPUs.
"""
