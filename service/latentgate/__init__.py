"""The service around the engines: gateway, broker, worker and command line."""
