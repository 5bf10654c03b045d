"""Structured output: JSON schemas and tool calls, enforced token by token with llguidance."""
