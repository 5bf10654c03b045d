"""SD3's transformer on the CPU kernels, which run a whole pass in one call."""
