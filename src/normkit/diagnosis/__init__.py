"""`normkit.doctor`. `observation/` watches one training step, and `rules/` holds a small rule for each finding."""
