"""Thin modules over `normkit.functional`."""
