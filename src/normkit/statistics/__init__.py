"""Giving a model's norms their statistics from the right data."""
