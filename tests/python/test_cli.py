"""Mistakes on the command line."""

from pathlib import Path

import pytest

from tilewright import cli

pytestmark = pytest.mark.usefixtures("own_process")

ADD = str(Path(__file__).parents[2] / "examples/add.py")


@pytest.mark.parametrize("command", [["explain"], ["export", "--output", "add"]])
@pytest.mark.parametrize(
    "expression, cause",
    [("add(", "never closed"), ("ad(8)", "'ad' is not defined"), ("add()", "'size'"), ("add", "not a kernel")],
)
def test_a_mistyped_kernel_gets_its_cause_and_no_traceback(command, expression, cause, capsys):
    assert cli.main([*command, ADD, "--kernel", expression]) == 1
    assert cause in capsys.readouterr().err


def test_an_unknown_architecture_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--arch", "hopper", ADD])
    assert "`hopper` is not a supported GPU architecture" in capsys.readouterr().err
