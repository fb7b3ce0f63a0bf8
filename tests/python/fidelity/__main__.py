"""Records the kernels on an H100, and says where the simulator differs: `python -m fidelity`, from tests/python."""

import argparse
import concurrent.futures
import multiprocessing
import signal
import sys

import numpy as np

from fidelity.harness import FORMAT_VERSION, RECORDING
from fidelity.kernels import CASES


def record(case):
    from tilewright import target

    signal.alarm(20)  # Ends this process if the kernel hangs.
    outputs = {case.key(name): array.view(np.uint8) for name, array in case.run_on_gpu().items()}
    return {"gpu": np.array(target.gpu_at(0).name), **outputs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=RECORDING)
    path = parser.parse_args().file
    recorded, troubles = {"version": np.array(FORMAT_VERSION)}, []
    remaining = iter(CASES)
    while True:
        # A kernel that faults spoils its process's CUDA context, so the rest get another.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            for case in remaining:
                try:
                    recorded.update(pool.submit(record, case).result())
                    troubles += case.differences(case.simulate(), recorded)
                except RuntimeError as error:
                    troubles.append(f"{case.name}: {error}")
                    break
            else:
                break
    if "gpu" not in recorded:
        sys.exit(troubles[0])
    np.savez_compressed(path, **recorded)
    print(*troubles, f"{len(CASES)} kernels, {len(troubles)} differences; recorded in {path}", sep="\n")
    return 1 if troubles else 0


if __name__ == "__main__":
    sys.exit(main())
