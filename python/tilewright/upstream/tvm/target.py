"""What to compile for."""

from tilewright.target import Target

__all__ = ["Target"]
