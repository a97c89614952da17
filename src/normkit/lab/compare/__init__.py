"""`normkit compare`: one network trained with each method."""
