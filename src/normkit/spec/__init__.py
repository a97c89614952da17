"""What a call is, for every backend: its operands, its options, their checks, and the shapes of its results."""
