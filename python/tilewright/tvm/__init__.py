"""The few names of TVM's that kernel libraries use, as aliases of our own objects."""

from tilewright.tracing import dtype as DataType
from tilewright.tvm import ir, target, testing, tir, tirx

__all__ = ["DataType", "ir", "target", "testing", "tir", "tirx"]
