"""Timing kernels, and checking them against a reference on invented inputs. It needs torch."""

from tilewright.profiler.bench import do_bench
from tilewright.profiler.profiler import Profiler
from tilewright.profiler.supply import TensorSupplyType, get_tensor_supply

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
