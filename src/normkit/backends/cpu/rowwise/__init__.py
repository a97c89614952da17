"""LayerNorm, RMSNorm and L2Norm. Each row is read from memory once; the second pass finds it in the cache."""
