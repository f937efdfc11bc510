"""Fused attention: no score matrix is stored, and hidden keys cost nothing."""
