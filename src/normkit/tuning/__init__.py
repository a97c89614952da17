"""`normkit tune`: checking and timing the Triton kernels on the user's GPU, for `backends/triton/tuned.py`."""
