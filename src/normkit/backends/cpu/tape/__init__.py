"""A pooling rule without Python: its operators are recorded once, and one kernel then runs the whole list.

Nothing is compiled for a rule. Each of torch's operators on a small table takes microseconds, and an instruction here a
few dozen nanoseconds.
"""
