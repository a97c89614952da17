"""Running a model once, on scratch state, and measuring what the rules need. Nothing here judges."""
