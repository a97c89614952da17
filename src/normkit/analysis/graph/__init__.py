"""Graphs of torch's functions, whether Dynamo has traced them or `recording.py`.

A file in `patterns/` proposes that some nodes equal one call of a norm. It looks at the mathematics alone.
`soundness.py` decides whether the call can take their place, and `fusing.py` puts it there.
"""
