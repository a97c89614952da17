"""Finding out what the norms of a user's model are and do. Every tool for whole models stands on this.

functions.py                    the one table of torch's norm functions and layers
watcher.py, blocks.py           catching a norm's call while the model runs; doing so for one thread, inside a block
graph/, patterns/               finding norms in a graph of torch's functions, and putting kernels in their place
recording.py, dependencies.py   one call of one module as such a graph, and everything that its code looks up
recognize.py                    the description of a norm that the tools work from
source/                         what the model's source can do with a layer or a norm, on any path
mixins.py, report.py, checking.py    changing a module in place; reporting it; undoing it if the results change
"""
