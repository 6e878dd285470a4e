"""The ``"voxwin"`` backend of ``torch.compile``: a front end to ``voxwin.graph``.

It works on Dynamo's own graph, and traces nothing more.

| File | Responsibility |
|---|---|
| ``nodes.py``  | Node metadata: op name, example value and purity |
| ``converters.py`` | Converters from PyTorch calls to network operations |
| ``probes.py`` | Tests whether a node converts, or returns the fallback reason |
| ``partition.py`` | Partitions the graph into fused subgraphs and fallback nodes |
| ``subgraph.py`` | Plans and runs a fused subgraph for each set of input shapes |
| ``unfused.py`` | Runs fallback nodes and their gradients on voxwin's kernels |
| ``program.py`` | The backend and its ``explain`` output |
| ``polyfills.py`` | Avoids a Dynamo graph break |

``voxwin_torch`` imports this package lazily, because importing Dynamo takes a second.
"""

from voxwin_torch.compiler import polyfills
from voxwin_torch.compiler.program import backend, capture_explanation

__all__ = ["backend", "capture_explanation"]

polyfills.register_polyfills()
