"""The commands that talk to a running server: `chat`, `image` and `status`."""
