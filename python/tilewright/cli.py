"""The `tilewright` command."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from collections.abc import Sequence

from tilewright import alias, cache, simulation, target
from tilewright.version import __version__


def _who_wins() -> str:
    if alias.is_ours():
        return "`import tilelang` gives Tilewright"
    other = alias.provider()
    found = f"gives another package, {os.path.dirname(other)}" if other else "finds nothing"
    return f"`import tilelang` {found}; under `tilewright run` or after tilewright.activate() it gives Tilewright"


def _run(args: argparse.Namespace) -> int:
    words = args.module if args.module is not None else args.script
    if not words:
        args.parser.error("give a SCRIPT, or -m MODULE")
    if args.module is None and not os.path.exists(words[0]):
        args.parser.error(f"there is no file {words[0]}")
    # The path starts as `python` would have it, and then our alias goes before even that.
    sys.path[0] = os.getcwd() if args.module else os.path.dirname(os.path.realpath(words[0]))
    sys.argv = list(words)
    alias.activate()
    if args.simulate or args.arch or args.checks:
        simulation.start(args.arch or target.ARCH_WITHOUT_GPU, args.checks or "error")
    if args.module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(words[0], run_name="__main__")
    return 0


def _cache(args: argparse.Namespace) -> int:
    if args.action == "clear":
        cache.disk().clear()
    entries, size = cache.disk().usage()
    print(f"{cache.folder()}: {entries} entries, {size / 2**20:.1f} MB")
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from tilewright import doctor

    print(f"Tilewright {__version__}, Python {sys.version.split()[0]}\n{_who_wins()}")
    return doctor.examine()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tilewright", epilog=f"Here, {_who_wins()}.")
    parser.add_argument("--version", action="version", version=f"Tilewright {__version__}")
    commands = parser.add_subparsers(title="commands")

    run = commands.add_parser(
        "run",
        usage="tilewright run [--simulate] [--arch ARCH] [--checks LEVEL] (SCRIPT | -m MODULE) [ARGS]",
        help="run a Python program with Tilewright as its tilelang",
    )
    run.add_argument("--simulate", action="store_true", help="run every CUDA kernel in the simulator")
    run.add_argument("--arch", help=f"simulate this architecture, not {target.ARCH_WITHOUT_GPU}")
    run.add_argument("--checks", choices=["error", "warn", "off"], help="what a simulated race is (an error)")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a file to run, and its arguments")
    run.set_defaults(command=_run, parser=run)

    cached = commands.add_parser("cache", help="show or clear the disk cache")
    cached.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cached.set_defaults(command=_cache)
    commands.add_parser("doctor", help="say what is installed, and what is missing").set_defaults(command=_doctor)

    args = parser.parse_args(argv)
    if "command" not in args:
        parser.print_help()
        return 0
    return args.command(args)
