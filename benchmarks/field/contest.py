"""Builds and checks a row's contenders, with whichever `tilelang` is first on the path."""

from typing import Any

import torch
from method import assert_close, poison, race

import tilelang
from field.rows import Launch, Row, Work

#: The keys of a tiling that go to the compiler, and not to the program.
SWITCHES = {"fast_math": "tl.enable_fast_math", "split_k": "tw.split_k"}


def build(row: Row, tiling: dict, tiny: bool = False) -> list[Any]:
    sizes = {name: value for name, value in tiling.items() if name not in SWITCHES}
    configs = {SWITCHES[name]: value for name, value in tiling.items() if name in SWITCHES}
    programs = row.program(**row.sizes(tiny), **sizes)
    programs = programs if isinstance(programs, list) else [programs]
    return [tilelang.compile(program, pass_configs=configs) for program in programs]


class Contest:
    """One row's tensors, and the results that each contender must give before it is timed."""

    def __init__(self, row: Row, tiny: bool = False) -> None:
        torch.manual_seed(0)
        self.row, self.tiny = row, tiny
        self.work: Work = row.work(**row.sizes(tiny))
        self.expected = self.work.expected()
        tolerance = self.work.tolerance
        self.tolerances = tolerance if isinstance(tolerance, list) else [tolerance] * len(self.expected)

    def tiled(self, tiling: dict) -> Launch:
        launch = self._launcher(build(self.row, tiling, self.tiny), tiling)
        poison(*self.work.outputs)
        launch()
        for output, expected, tolerance in zip(self.work.outputs, self.expected, self.tolerances, strict=True):
            assert_close(output.reshape(expected.shape), expected, tolerance)
        return launch

    def peer(self, launch: Launch) -> Launch:
        result = launch()
        if isinstance(result, torch.Tensor):
            assert_close(result.reshape(self.expected[0].shape), self.expected[0], 8 * self.tolerances[0])
        return launch

    def fastest(self, dropping: tuple[type[Exception], ...]) -> Launch:
        """The best of the row's tilings. One that fails in a way that `dropping` lists drops out."""
        launches, failures = {}, []
        for tiling in self.row.tilings:
            try:
                launches[str(tiling)] = self.tiled(tiling)
            except dropping as failure:
                failures.append(failure)
        if not launches:
            raise failures[0]
        seconds = race(launches, rounds=7, warmup=2)
        return launches[min(seconds, key=seconds.__getitem__)]

    def _launcher(self, kernels: list[Any], tiling: dict) -> Launch:
        work = self.work
        if work.bind:
            return work.bind(kernels)
        arguments = [*work.inputs, *work.scratch(tiling), *work.outputs]

        def launch() -> None:
            for output in work.zeroed:
                output.zero_()
            kernels[0](*arguments)

        return launch
