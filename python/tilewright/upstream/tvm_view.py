"""From a traced program to a tree of `tvm.tirx`'s statements, and back."""

from tilewright.upstream.tvm._building import build_program
from tilewright.upstream.tvm._reading import read_program

__all__ = ["build_program", "read_program"]
