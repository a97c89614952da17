"""Reading the arrays and checkpoints that users point the commands at, and writing results safely."""

from normkit.lab.files.arrays import load_arrays, load_tensor, shapes_in
from normkit.lab.files.output import json_text, write_json
from normkit.lab.files.weights import load_state

__all__ = ["json_text", "load_arrays", "load_state", "load_tensor", "shapes_in", "write_json"]
