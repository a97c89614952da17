"""Reading and quoting the names that users gave to folders and weights."""

import re
from collections.abc import Sequence


def words(name: str) -> list[str]:
    """The words of "state_dict_ema", "modelEMA" or "Training Set 2", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def listed(names: Sequence[str], shown: int = 1) -> str:
    return ", ".join(map(repr, names[:shown])) + (f" and {len(names) - shown} more" if len(names) > shown else "")
