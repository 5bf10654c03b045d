"""The queue between gateways and workers.

A `Transport` offers atomic operations on opaque text. The rules above it are written once:
`Dispatcher` is a gateway's side and `Courier` a worker's.
"""
