"""Run at the start of every Python that inherits the ``PYTHONPATH`` of ``voxwin run``.

That may be any version from any environment, so this file uses only portable features.
"""

import os
import sys

_site_directory = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _site_directory]

if os.environ.get("VOXWIN_RUN_PREFIX") == os.path.realpath(sys.prefix):
    from voxwin_run import startup

    startup.install_hooks()

# This file shadows the user's sitecustomize, so import that one instead if it exists.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if "sitecustomize" not in (getattr(error, "name", None) or str(error)):
        raise
    sys.modules["sitecustomize"] = _this_module
