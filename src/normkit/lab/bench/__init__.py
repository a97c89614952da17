"""`normkit bench`: layers against eager, torch.compile and the floor, and whole models against themselves."""
