"""The way from Python into the kernels: a builtin function that is itself compiled, and the loading of code."""
