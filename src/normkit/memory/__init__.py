"""`save_memory`: rebuilding in backward what one cheap pass can make from tensors that autograd keeps anyway.

While a model runs, a `Recorder` sees each of torch's functions and each kernel's call. Its `StorageTracker` knows which
memory autograd keeps, and which can be rebuilt from that. What a function saves goes into a `Slot`, which then holds
either the tensor or the way to rebuild it.
"""
