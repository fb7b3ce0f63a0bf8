"""Records the kernels on an H100, and says where the simulator differs: `python -m fidelity`, from tests/python."""

import argparse
import multiprocessing
import signal
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from fidelity.harness import FORMAT_VERSION, RECORDING
from fidelity.kernels import CASES
from tilewright import target

PATIENCE_SECONDS = 20


def record(case):
    signal.alarm(PATIENCE_SECONDS)  # Ends this process if the kernel hangs.
    recorded = {**case.record(), "gpu": np.array(target.gpu_at(0).name)}
    signal.alarm(0)
    return recorded


def record_all(cases):
    """What the GPU wrote, and a line for each fault or difference."""
    recorded, troubles, pool = {"version": np.array(FORMAT_VERSION)}, [], None
    for case in cases:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            recorded.update(pool.submit(record, case).result())
            troubles += case.differences(case.simulate(), recorded)
        except RuntimeError as error:
            troubles.append(f"{case.name}: {error}")
            pool.shutdown()  # A kernel that faults spoils its process's CUDA context, so the rest get another.
            pool = None
    if pool:
        pool.shutdown()
    return recorded, troubles


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=RECORDING)
    path = parser.parse_args().file
    recorded, troubles = record_all(CASES)
    if "gpu" not in recorded:
        sys.exit(troubles[0])
    np.savez_compressed(path, **recorded)
    print(*troubles, f"{len(CASES)} kernels, {len(troubles)} differences; recorded in {path}", sep="\n")
    return 1 if troubles else 0


if __name__ == "__main__":
    sys.exit(main())
