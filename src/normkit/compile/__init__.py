"""`torch.compile(model, backend="normkit")`: the patterns of `analysis/`, on Dynamo's graphs."""
