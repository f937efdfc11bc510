"""Sequence operators and key lists."""
