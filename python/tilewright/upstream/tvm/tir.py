"""The former name of `tirx`."""

from tilewright.upstream.tvm import tirx

__all__, __path__ = tirx.__all__, tirx.__path__
globals().update({name: getattr(tirx, name) for name in __all__})
