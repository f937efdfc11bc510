"""The text models."""
