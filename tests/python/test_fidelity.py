"""The simulator against an H100, on a kernel for every instruction."""

import pathlib
import re

import numpy as np
import pytest
from fidelity.harness import ARCH
from fidelity.kernels import CASES

from tilewright import target

OPS = pathlib.Path(__file__).parents[2] / "src" / "ir" / "ops.def"
# These have no name in the text form, never reach thread IR, or are refused.
UNNAMED = {"int", "float", "string", "var", "load", "address", "cast", "math"}
NEVER_RUN = {"team_leader", "sync_team", "assume", "extern"}


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.gpu
@each_case
def test_the_simulator_matches_the_gpu(case):
    if target.gpu_arch() != ARCH:
        pytest.skip(f"needs an {ARCH} GPU")
    recorded = {case.key(name): array.view(np.uint8) for name, array in case.run_on_gpu().items()}
    assert list(case.differences(case.simulate(), recorded)) == []


@each_case
def test_the_kernel_is_sound_and_compiles(case):
    assert case.simulate()
    assert case.compile().startswith(b"\x7fELF")


def test_every_operation_has_a_kernel():
    names = set(re.findall(r'^TW_OP\(\w+, "([^"]+)"', OPS.read_text(), re.MULTILINE)) - UNNAMED - NEVER_RUN
    text = "\n".join(case.text for case in CASES)
    assert len(names) > 60
    assert [name for name in names if not re.search(rf"(?<!\w){re.escape(name)}[ (]", text)] == []


def test_a_wrong_bit_is_a_difference():
    case = next(case for case in CASES if case.name == "cp_async")
    simulated = case.simulate()
    recording = {case.key("out"): simulated["out"].view(np.uint8).copy()}
    recording[case.key("out")][20] ^= 1
    assert "1 differ, first [5]" in next(case.differences(simulated, recording))
