"""The examples in docs/language.md run, and their assertions hold."""

import re
import runpy
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "language.md"


def test_examples_run(tmp_path):
    examples = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    assert examples
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples), encoding="utf-8")
    runpy.run_path(str(script))
