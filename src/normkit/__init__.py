"""Every normalization method for PyTorch."""
