"""`pytest --simulate`. Without one of its options, this does nothing."""

from __future__ import annotations

from typing import Any, get_args

import pytest

from tilewright import simulation, target
from tilewright.errors import KernelError
from tilewright.upstream import alias


def pytest_addoption(parser: Any) -> None:
    add = parser.getgroup("tilewright", "Tilewright's simulator").addoption
    add("--simulate", action="store_true", help="run every CUDA kernel in the simulator")
    add("--simulate-arch", metavar="ARCH", help=f"simulate this architecture, not {target.ARCH_WITHOUT_GPU}")
    add("--simulate-checks", choices=get_args(simulation.Checks), help="what a simulated race is (an error)")
    add("--simulate-report", metavar="KINDS", help=f"also report these, of {','.join(simulation.REPORTS)}")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: Any) -> None:
    """A conftest.py may already ask torch whether there is a GPU."""
    given = early_config.known_args_namespace
    if not (given.simulate or given.simulate_arch or given.simulate_checks or given.simulate_report):
        return
    try:
        alias.activate()
        arch = given.simulate_arch or target.ARCH_WITHOUT_GPU
        simulation.start(arch, given.simulate_checks or "error", given.simulate_report or "")
    except (KernelError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None


def pytest_report_header() -> str | None:
    arch = simulation.active_arch()
    return arch and f"tilewright: simulating {arch}, checks={simulation.settings().checks}"
