"""The queue between gateways and workers.

A `Transport` offers atomic operations on opaque text. The rules above it are written once:
`GatewayClient` is a gateway's side and `WorkerClient` a worker's.
"""
