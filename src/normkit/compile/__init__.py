"""`torch.compile(model, backend="normkit")`.

A file in `patterns/` proposes that some nodes of Dynamo's graph equal one call of a norm. It looks at the mathematics
alone. `soundness.py` decides whether the call can take their place, and `rewrite.py` puts it there.
"""
