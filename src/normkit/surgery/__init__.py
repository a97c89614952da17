"""Recognizing the norms of any model by what they compute, and rewriting them in place.

tracer.py → graph.py     one module's forward as a list of steps, with the conditions under which that holds
sites.py, identify.py    which steps are norms: torch's functions and layers, or a formula written by hand
recognize.py             the description of a norm that every rewrite, and the doctor, works from
fusion.py, programs.py   the faster forward that `accelerate` installs
traits.py, rewrite.py    changing a module in place, and undoing everything on an error
"""
