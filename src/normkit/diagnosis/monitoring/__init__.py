"""`monitor`: doctor's observations and rules, on samples of a training run.

`steps` counts the steps, and `entrances` notices the model's calls. When a step is due, `sample` observes its forward
pass. `measures` turns that into numbers, and `trends` into findings.
"""
