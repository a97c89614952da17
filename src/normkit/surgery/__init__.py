"""Recognizing the norms of any model by what they compute, and rewriting them in place.

recording.py, dependencies.py   one call of one norm module as a torch.fx graph, and the names that its code looks up
identify.py, formulas.py        proving that such a graph is a norm, and computing that norm on the kernels
sites.py, redirect.py           the same for torch's own layers and functions
recognize.py                    the description of a norm that every rewrite, and the doctor, works from
interception.py, calls.py       how `accelerate` takes a module's calls, and where it sends each
plans.py, journal.py            the faster graphs of one module, and the record of what ran
traits.py, rewrite.py           changing a module in place, and undoing everything on an error
paths/                          what the model's source can do with a layer or a norm, on any path
dataflow.py, pairing.py         which layer feeds which norm, on the example and on every path; for `fold`
baking.py                       computed weights as plain parameters; for `fold`
convert.py, demands.py          giving a norm another class, and whether the model allows it; for `swap` and `sync`
batches.py, observe.py          from a loader's batch to the data that each norm sees; for `recalibrate`
"""
