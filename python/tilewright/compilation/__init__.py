"""From a traced program to a kernel that can be called."""

from tilewright.compilation.decorator import JITImpl, jit
from tilewright.compilation.functions import compile, lower, par_compile
from tilewright.compilation.kernel import JITKernel
from tilewright.compilation.params import KernelParam

__all__ = ["JITImpl", "JITKernel", "KernelParam", "compile", "jit", "lower", "par_compile"]
