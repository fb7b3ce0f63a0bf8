"""Writes the types of the native module: `write_stubs.py MODULE_FILE FOLDER`. The package need not be installed."""

import importlib.util
import sys
import types
from pathlib import Path

from nanobind.stubgen import StubGen

file, folder = sys.argv[1], Path(sys.argv[2])
sys.modules["tilewright"] = types.ModuleType("tilewright")
spec = importlib.util.spec_from_file_location("tilewright._core", file)
core = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)

folder.mkdir(parents=True, exist_ok=True)
stubs = StubGen(core, recursive=True, include_private=True, output_file=folder / "__init__.pyi", quiet=True)
stubs.put(core)
(folder / "__init__.pyi").write_text(stubs.get(), encoding="utf-8")
