"""Costs that all families share: calls, threads and size."""
