"""`tilewright check`: runs a program in the simulator, once for each architecture, and gives one verdict."""

from __future__ import annotations

import dataclasses
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from tilewright import simulation
from tilewright.errors import InternalError, KernelError, KernelWarning, SimulationError
from tilewright.simulation import journal
from tilewright.upstream import alias

EXIT_CODES = {"passed": 0, "failed": 1, "unchecked": 3}
#: These say nothing against the program, but leave part of it unchecked.
_OBSTACLES = ("unsupported", "internal", "no-launch", "timeout")


@dataclasses.dataclass
class Verdict:
    file: str
    archs: list[str]
    kernels: list[str] = dataclasses.field(default_factory=list)
    findings: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def word(self) -> str:
        codes = {finding["code"] for finding in self.findings if finding["severity"] == "error"}
        return "failed" if codes.difference(_OBSTACLES) else "unchecked" if codes else "passed"

    def add(self, finding: dict[str, Any], arch: str) -> None:
        """A fault is listed once for its line, with the first words in which it was met."""
        key = _key(finding)
        known = next((other for other in self.findings if _key(other) == key), None)
        if known is None:
            self.findings.append({**finding, "archs": [arch]})
        elif arch not in known["archs"]:
            known["archs"].append(arch)

    def as_json(self) -> str:
        return json.dumps({"format": 1, "verdict": self.word, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        parts = []
        for found in self.findings:
            notes = [(note["file"], note["line"], note["message"]) for note in found["notes"]]
            message = f"{found['severity']} [{found['code']}] on {', '.join(found['archs'])}: {found['message']}"
            parts.append(str(KernelError(message, found["help"], found["file"], found["line"] or 0, notes)))
        errors = sum(finding["severity"] == "error" for finding in self.findings)
        counts = [(len(self.kernels), "kernel"), (errors, "error"), (len(self.findings) - errors, "warning")]
        summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts)
        return "\n\n".join([*parts, f"{self.file}: {self.word} on {', '.join(self.archs)} ({summary})"])


def _key(finding: dict[str, Any]) -> tuple[Any, ...]:
    is_about_a_name = finding["code"] in ("unwritten", "partial", "warning") or finding["file"] is None
    lines = [note["line"] for note in finding["notes"]]
    return finding["code"], finding["file"], finding["line"], lines, is_about_a_name and finding["message"]


def _finding(code: str, message: str, remedy: str = "") -> dict[str, Any]:
    return {
        "code": code,
        "severity": "error",
        "file": None,
        "line": None,
        "message": message,
        "help": remedy,
        "notes": [],
    }


def check(file: str, arguments: Sequence[str], archs: Sequence[str], report: str, timeout: float | None) -> Verdict:
    """What the program prints goes to stderr."""
    verdict = Verdict(file, list(archs))
    for arch in archs:
        entries = _run_apart([sys.executable, "-m", __name__, arch, report, file, *arguments], timeout)
        kernels = [entry["kernel"] for entry in entries if "kernel" in entry]
        findings = [entry for entry in entries if "code" in entry]
        if not kernels and not any(finding["severity"] == "error" for finding in findings):
            remedy = "Call each kernel on CUDA tensors, or by kernel.simulate. For a test file, use pytest --simulate."
            findings.append(_finding("no-launch", "the program launched no kernel", remedy))
        verdict.kernels = list(dict.fromkeys([*verdict.kernels, *kernels]))
        for finding in findings:
            verdict.add(finding, arch)
    return verdict


def _run_apart(command: list[str], timeout: float | None) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        environment = {**os.environ, journal.VARIABLE: file.name, "PYTHONBREAKPOINT": "0"}
        try:
            status = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=2, timeout=timeout)
            ending = [_finding("crash", f"the process ended with status {status.returncode}")] * (
                status.returncode != 0
            )
        except subprocess.TimeoutExpired:
            ending = [_finding("timeout", f"the program was stopped after {timeout:g} seconds")]
        return [json.loads(line) for line in file if line.endswith(b"\n")] + ending


def _note_exception(error: BaseException, file: str) -> None:
    if isinstance(error, KernelError) and error.file is not None:
        journal.note(error.kind if isinstance(error, SimulationError) else "compile", error)
        return
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
    code = (
        "compile" if isinstance(error, KernelError) else "internal" if isinstance(error, InternalError) else "program"
    )
    text = "".join(traceback.format_exception_only(error)).strip()
    placed = KernelError(text, "", file, lines[-1]) if lines else KernelError(text)
    journal.note(error.kind if isinstance(error, SimulationError) else code, placed)


def _run_here(arch: str, report: str, file: str, *arguments: str) -> None:
    """Faults that a GPU would run past are warnings, so that one run finds them all."""
    show = warnings.showwarning

    def show_or_note(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if issubclass(category, KernelWarning):
            journal.note("warning", KernelError(str(message), "", filename, lineno), "warning")
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = show_or_note  # type: ignore[assignment]
    sys.argv, sys.path[0] = [file, *arguments], os.path.dirname(os.path.realpath(file))
    alias.activate()
    simulation.start(arch, "warn", report)
    try:
        runpy.run_path(file, run_name="__main__")
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            _note_exception(error, file)


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
