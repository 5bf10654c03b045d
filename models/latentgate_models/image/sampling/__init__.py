"""Samplers, noise schedules and guidance."""
