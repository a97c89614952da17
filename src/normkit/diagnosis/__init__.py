"""`normkit.doctor`: one observed training step, and a small rule for each thing that can be wrong with it."""
