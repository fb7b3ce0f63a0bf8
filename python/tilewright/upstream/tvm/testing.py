"""Marks for tests."""

from tilewright.testing import main, requires_cuda, requires_package

__all__ = ["main", "requires_cuda", "requires_package"]
