"""`normkit tune`: checking and timing the Triton kernels on the user's GPU. `ops/verdicts.py` reads what it finds."""
