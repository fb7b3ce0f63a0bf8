"""The mock driver from Python, and a framework whose "GPU" tensors offer DLPack's C table."""

import contextlib
import ctypes
import dataclasses
import math
import struct
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_uint, c_void_p

from tilewright import _core, frameworks

driver = ctypes.CDLL("libcuda.so.1")
launches = []
images = []  # The machine code of each launch.
_loaded = []
_state = threading.local()
_param_sizes = []


def counter(name):
    return c_int.in_dll(driver, name).value


@dataclasses.dataclass
class Launch:
    name: str
    device: int
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    cooperative: bool
    params: list  # Each as an unsigned number, but a tensor map as a list of its words.
    dependent: bool = False


def _read(address, size):
    data = ctypes.string_at(address, size)
    return int.from_bytes(data, "little") if size <= 8 else list(memoryview(data).cast("Q"))


def _sections(address):
    """Of the ELF file that starts there, by name."""
    table, count, names = struct.unpack_from("40xQ12xHH", ctypes.string_at(address, 64))
    headers = [struct.unpack("II16xQQ24x", ctypes.string_at(address + table + 64 * i, 64)) for i in range(count)]
    text = address + headers[names][2]
    return {
        ctypes.string_at(text + name).decode(): ctypes.string_at(address + offset, size)
        for name, kind, offset, size in headers
        if ctypes.string_at(text + name).startswith((b".text.", b".nv.info."))
    }


def _declared_sizes(attributes):
    """Of a kernel's parameters, from the records of its `.nv.info` section."""
    sizes, at = {}, 0
    while at < len(attributes):
        form, kind, length = struct.unpack_from("BBH", attributes, at)
        if kind == 0x17:
            ordinal, flags = struct.unpack_from("4xH2xI", attributes, at + 4)
            sizes[ordinal] = flags >> 18
        at += 4 + (length if form == 4 else 0)
    return [sizes[ordinal] for ordinal in sorted(sizes)]


@CFUNCTYPE(c_int, c_void_p)
def _on_load(address):
    _loaded.append(_sections(address) if ctypes.string_at(address, 5) == b"\x7fELF\x02" else {})
    return len(_loaded) - 1


@CFUNCTYPE(None, c_char_p, c_int, c_int, POINTER(c_uint), c_void_p, POINTER(c_void_p))
def _on_launch(name, device, image, sizes, stream, params):
    images.append(_loaded[image])
    param_sizes = _declared_sizes(_loaded[image][f".nv.info.{name.decode()}"]) if _loaded[image] else _param_sizes
    values = [_read(params[index], size) for index, size in enumerate(param_sizes)]
    grid, block = tuple(sizes[:3]), tuple(sizes[3:6])
    launches.append(
        Launch(name.decode(), device, grid, block, sizes[6], stream or 0, bool(sizes[7]), values, bool(sizes[8]))
    )
    behave(launches[-1])


def behave(launch):
    """Replaced by a test that wants a launch to have an effect."""


def expect(*param_sizes):
    """Starts a fresh record of launches, whose parameters have these sizes unless real machine code says."""
    launches.clear()
    images.clear()
    _param_sizes[:] = param_sizes


class Launcher(_core.Launcher):
    """Launches whatever `load(gpu)` gives."""

    def __init__(self, load, inputs):
        super().__init__("f", inputs.split(), [])
        self._load = load

    def __call__(self, *inputs):
        return self._launch(inputs)

    def _executable(self, how, gpu, on_host, breaches):
        return self._load(gpu)


class _DLTensor(ctypes.Structure):
    _fields_ = [
        *[("data", c_void_p), ("device_type", c_int), ("device_id", c_int), ("ndim", c_int)],
        *[("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", ctypes.c_uint64)],
    ]


@CFUNCTYPE(c_int, ctypes.py_object, POINTER(_DLTensor))
def _view(tensor, out):
    out[0] = tensor.dlpack
    return 0


@CFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
def _current_stream(device_type, device, out):
    out[0] = getattr(_state, "streams", {}).get(device, 0)
    return 0


@contextlib.contextmanager
def stream(device, handle):
    _state.streams = {device: handle}
    yield
    _state.streams = {}


def _capsule(structure, name):
    make = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
    return make(ctypes.addressof(structure), name, None)


_TABLE = (c_void_p * 7)(1 + (3 << 32), 0, 0, 0, 0, ctypes.cast(_view, c_void_p), ctypes.cast(_current_stream, c_void_p))
_TABLE_NAME = b"dlpack_exchange_api"  # A capsule only borrows its name.
_TYPES = {"float16": (2, 16), "bfloat16": (4, 16), "float32": (2, 32), "uint8": (1, 8)}


class PlainTensor:
    """Offers only `__dlpack__`. Its address is made up, and never read."""

    _next_address = 1 << 32

    def __init__(self, shape, dtype="float32", device=0, address=None, strides=None):
        PlainTensor._next_address += 1 << 32
        self.shape, self.dtype, self.device = shape, dtype, device
        self.address = address or PlainTensor._next_address
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        sizes = [(c_int64 * len(shape))(*values) for values in (shape, strides)]
        self.dlpack = _DLTensor(self.address, 2, device, len(shape), *_TYPES[dtype], 1, *sizes, 0)

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        self.consumer_stream = stream
        return _capsule(self.dlpack, b"dltensor")


class Tensor(PlainTensor):
    __dlpack_c_exchange_api__ = _capsule(_TABLE, _TABLE_NAME)


def _allocator(like, gpu, dtype, original=frameworks.allocator):
    if gpu is None:
        return original(like, gpu, dtype)
    return lambda shape, strides: Tensor(shape, dtype, gpu, strides=strides)


frameworks.allocator = _allocator
c_void_p.in_dll(driver, "on_load").value = ctypes.cast(_on_load, c_void_p).value
c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(_on_launch, c_void_p).value
