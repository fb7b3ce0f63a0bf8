"""Another home of the classes of `tirx`."""

from tilewright.upstream.tvm import tirx

__all__ = [name for name in tirx.__all__ if name[0].isupper()]
globals().update({name: getattr(tirx, name) for name in __all__})
