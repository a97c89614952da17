"""Reading a model's source to learn what can happen to a layer or a norm on any path through it.

Nothing of the model is run. Its modules are the real ones, and each argument of a method may be anything.

sources.py      a function's syntax tree
values.py       what a variable may hold
interpreter.py  Python's statements and expressions on such values
functions.py    the functions and methods of Python and torch that pass modules or shapes on
events.py       what can happen to a layer or a norm, and where
attributes.py   the attributes of real objects as values
survey.py       the ways into a model, its calls, and the record of what they do
"""
