"""Adapters for other frameworks. Each submodule imports its framework; this package does not."""
