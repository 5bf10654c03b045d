"""The endpoints. Each has its own request body, response formatter and routes."""
