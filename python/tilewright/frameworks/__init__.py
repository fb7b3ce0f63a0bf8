"""What a call asks about array libraries. None of them is imported unless the caller has done so.

The native call looks up `allocator`, `current_stream`, `describe`, `may_be_traced` and `record` here, by name.
"""

from tilewright.frameworks._arrays import (
    CPU,
    Description,
    allocator,
    current_stream,
    describe,
    numpy_dtype,
    torch_dtype,
)
from tilewright.frameworks._tracers import (
    handles,
    is_exporting,
    is_read_by_dynamo,
    may_be_traced,
    new_handle,
    read_by_dynamo_as,
    record,
)

__all__ = [
    "CPU",
    "Description",
    "allocator",
    "current_stream",
    "describe",
    "handles",
    "is_exporting",
    "is_read_by_dynamo",
    "may_be_traced",
    "new_handle",
    "numpy_dtype",
    "read_by_dynamo_as",
    "record",
    "torch_dtype",
]
