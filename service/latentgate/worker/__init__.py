"""The process that runs one engine on jobs from the broker."""
