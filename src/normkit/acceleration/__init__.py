"""`accelerate`: running the norms of an existing model on the kernels.

interception.py    taking over a module's calls, while its class and its forward stay as they are
calls.py           where each call goes: to one of the next three, or to the module's own code
torch_calls.py     one of torch's layers or functions, with torch's layout and errors
plans.py           any other norm's recorded graph, with its norm fused
redirect.py        the module's own code, with only its calls of torch's norm functions replaced
"""
