"""What the tools return. The tools make these objects; import them for type annotations.

| Tool | Result | Its parts |
|---|---|---|
| `accelerate`, `restore`, `fold`, `freeze`, `unfreeze`, `recalibrate`, `swap`, `sync` | `Report` | `Entry` |
| `save_memory` | `MemoryReport` | |
| `doctor` | `Diagnosis` | `Finding`, `Depth`, `Shift` |
| `monitor` | `Watch` | `RunFinding` |
| `compare` | `Comparison` | `Run`, `Setting`, `Chance` |
| `explain` | `Explanation` | |
| `tune` | `Tuning` | |

Each result prints legibly in a terminal and in a notebook. All but `Explanation` have `to_dict()`, for JSON.
"""

from normkit.analysis.report import Entry, Report
from normkit.diagnosis.findings import Finding
from normkit.diagnosis.monitoring.monitor import Watch
from normkit.diagnosis.monitoring.trends import RunFinding
from normkit.diagnosis.observation.records import Depth
from normkit.diagnosis.report import Diagnosis, Shift
from normkit.lab.compare.report import Chance, Comparison
from normkit.lab.compare.results import Run, Setting
from normkit.lab.explain import Explanation
from normkit.memory.save import MemoryReport
from normkit.tuning.report import Tuning

__all__ = [
    "Chance",
    "Comparison",
    "Depth",
    "Diagnosis",
    "Entry",
    "Explanation",
    "Finding",
    "MemoryReport",
    "Report",
    "Run",
    "RunFinding",
    "Setting",
    "Shift",
    "Tuning",
    "Watch",
]
