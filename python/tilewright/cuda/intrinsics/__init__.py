"""Helpers for kernels that drive the tensor cores by hand."""

from tilewright.cuda.intrinsics.mma import TensorCoreIntrinEmitter
from tilewright.cuda.intrinsics.swizzle import get_swizzle_layout, make_mma_swizzle_layout

__all__ = ["TensorCoreIntrinEmitter", "get_swizzle_layout", "make_mma_swizzle_layout"]
