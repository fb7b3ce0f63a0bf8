"""The field: plain programs, as users first write them, on shapes that the compiler was not tuned for."""

from field import attention, products, streaming

ROWS = {row.name: row for module in (products, attention, streaming) for row in module.ROWS}
