"""Runs kernels of random scalar expressions, and compares each result with the model's, bit for bit.

python -m random_programs.scalars --count 200 --targets c sm_90a gpu --jobs 4
"""

import argparse
import concurrent.futures
import importlib.util
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from . import scalar_upstream, upstream
from .scalar_programs import ScalarProgram

TARGETS = ["c", "sm_80", "sm_90a"]


def traced(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scalar_program.py")
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module.main


def arrays_of(program):
    kinds = {dtype: getattr(ml_dtypes, dtype, dtype) for dtype in (*program.inputs, *program.outputs)}
    inputs = [np.array(columns, kinds[dtype]) for dtype, columns in program.inputs.items()]
    return inputs, {dtype: np.zeros((rows, program.elements), kinds[dtype]) for dtype, rows in program.outputs.items()}


def run(program, target):
    inputs, outputs = arrays_of(program)
    if target == upstream.TARGET:
        scalar_upstream.launch(traced, program.source, [*inputs, *outputs.values()])
        return outputs
    import tilewright

    main = traced(program.source)
    if target == "c":
        launch = tilewright.compile(main, target="c")
    elif target == "gpu":
        launch = tilewright.compile(main, target="cuda").offload
    else:
        launch = tilewright.compile(main, target=f"cuda -arch={target}").simulate
    launch(*inputs, *outputs.values())
    return outputs


def is_same(got, expected):
    if isinstance(expected, float):
        return math.isnan(got) if math.isnan(expected) else repr(float(got)) == repr(expected)
    return expected is None or int(got) == expected


def mismatches(program, outputs):
    """For each wrong result: its expression, and the first element that shows it."""
    for result in program.results:
        got = outputs[result.dtype][result.row]
        wrong = [i for i, expected in enumerate(result.expected) if not is_same(got[i], expected)]
        if wrong:
            text = program.definition(result.text)
            given = ", ".join(f"{name} = {program.names[name].items[wrong[0]]!r}" for name in program.names_in(text))
            yield f"{result.dtype}({text}) is {got[wrong[0]]}, not {result.expected[wrong[0]]}, for {given}"


def failures(seed, targets):
    """The first wrong result on each target: later ones are mostly made from it. None if TileLang refuses."""
    program = scalar_upstream.program_for(seed) if targets == [upstream.TARGET] else ScalarProgram(seed)
    found = []
    for target in targets:
        try:
            failure = next(mismatches(program, run(program, target)), None)
        except upstream.RefusedError:
            return None
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        if failure:
            found.append(f"seed {seed}, {program.form}, {target}: {failure}")
    return found


def _until(deadline, seed, targets):
    return failures(seed, targets) if time.time() < deadline else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=[*TARGETS, "gpu"])
    parser.add_argument("--upstream", metavar="DIR", help="run them on the TileLang in this folder instead")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument("--show", action="store_true", help="print the first program, and run none")
    options = parser.parse_args()
    if options.show:
        return print(ScalarProgram(options.first).source)
    os.environ.update(TILELANG_DISABLE_CACHE="1", TILELANG_PRINT_ON_COMPILATION="0")
    if options.upstream:
        os.environ[upstream.FOLDER], options.targets = os.path.abspath(options.upstream), [upstream.TARGET]
    deadline, ran, failed = time.time() + options.seconds, 0, 0
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as pool:
        seeds = range(options.first, options.first + options.count)
        for future in [pool.submit(_until, deadline, seed, options.targets) for seed in seeds]:
            found = future.result()
            ran, failed = ran + (found is not None), failed + bool(found)
            for failure in found or ():
                print(failure, flush=True)
    print(f"{ran} programs ran, and {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
