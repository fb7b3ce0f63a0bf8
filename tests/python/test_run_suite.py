"""The script that scores an outside suite."""

import json
import pathlib
import subprocess
import sys

SCRIPT = pathlib.Path(__file__).parents[2] / "tools" / "run_suite.py"

MIXED = """
import os, time, pytest

@pytest.mark.parametrize("n", [64, 2])
def test_only_small(n): assert n == 2
def test_skips(): pytest.skip("no")
def test_crashes(): os.abort()
def test_slow(): time.sleep(60)
def test_after_the_crash(): pass
def test_left_out(): assert False
"""


def test_every_kind_of_failure_counts(tmp_path):
    (tmp_path / "test_mixed.py").write_text(MIXED)
    (tmp_path / "test_broken.py").write_text("import not_installed")
    (tmp_path / "list.tsv").write_text(
        "path\ttest functions\tleft out\ntest_mixed.py\t5\ttest_left_out\ntest_broken.py\t2\t-\nabsent.py\t9\t-\n"
    )
    options = ["--simulate", "--smallest", "--timeout=2", "--list", tmp_path / "list.tsv", "--json", tmp_path / "out"]
    finished = subprocess.run([sys.executable, SCRIPT, tmp_path, *options], capture_output=True, text=True)
    assert "2 of 7 functions pass simulated as sm_90a" in finished.stdout, finished.stdout + finished.stderr
    assert finished.returncode == 1
    failures = json.loads((tmp_path / "out").read_text())["failures"]
    assert [name for name, failure in failures.items() if failure is None] == [
        "test_mixed.py::test_only_small",
        "test_mixed.py::test_after_the_crash",
    ]
    for cause in ("Skipped", "crashed", "more than 2 s", "not_installed"):
        assert cause in finished.stdout
