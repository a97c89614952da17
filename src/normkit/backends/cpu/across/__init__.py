"""Norms across the channels of each position."""
