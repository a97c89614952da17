"""`fold`, `swap`, `freeze` and `sync`: changing a model's norms in place."""
