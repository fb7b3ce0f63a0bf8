"""Tilewright: an independent compiler for the TileLang kernel language.

Programs import it as `tilelang`. This package has the same entry points, and what is Tilewright's alone.
"""

from tilewright.alias import activate
from tilewright.compilation import JITImpl, JITKernel, compile, jit, lower, par_compile
from tilewright.env import disable_cache, enable_cache, is_cache_enabled
from tilewright.errors import InternalError, KernelError, KernelWarning, SimulationError, UnsupportedError
from tilewright.log import set_log_level
from tilewright.pass_configs import PassConfigKey
from tilewright.simulation import simulate
from tilewright.target import Target
from tilewright.version import __version__

__all__ = [
    "InternalError",
    "JITImpl",
    "JITKernel",
    "KernelError",
    "KernelWarning",
    "PassConfigKey",
    "SimulationError",
    "Target",
    "UnsupportedError",
    "__version__",
    "activate",
    "compile",
    "disable_cache",
    "enable_cache",
    "is_cache_enabled",
    "jit",
    "lower",
    "par_compile",
    "set_log_level",
    "simulate",
]
