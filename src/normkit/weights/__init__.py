"""Normalizing weights in place of activations, as torch parametrizations, and networks that need nothing more."""
