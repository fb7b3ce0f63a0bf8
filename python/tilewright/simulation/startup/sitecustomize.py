"""On the path of a simulated program's children, so that they simulate from their first line."""

import importlib
import importlib.util
import os
import sys

sys.path.remove(os.path.dirname(__file__))

# The installation's own module of this name, which this one hid.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)

if importlib.util.find_spec("tilewright"):
    importlib.import_module("tilewright.simulation").resume()
