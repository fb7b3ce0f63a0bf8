"""Which targets there are."""


def enabled(target: str) -> bool:
    return target in ("cpu", "c", "cuda")
