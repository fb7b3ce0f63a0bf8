"""What a row is, and the helpers that the families share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Launch = Callable[[], Any]
BF16, F32, FP8, I32 = "bfloat16", "float32", "float8_e4m3fn", "int32"
COPY = "device copy"


@dataclasses.dataclass
class Work:
    """A row's tensors. The kernel is called with the inputs, then the scratch, then the outputs."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    expected: Callable[[], Sequence[torch.Tensor]]
    peers: dict[str, Launch]  # The fastest counts. One that returns a tensor is checked against the first output.
    context: dict[str, Launch] = dataclasses.field(default_factory=dict)  # Yardsticks that solve an easier problem.
    tolerance: float | Sequence[float] = 2**-7
    zeroed: Sequence[torch.Tensor] = ()  # Outputs that the kernel adds to. Clearing them is part of the time.
    scratch: Callable[[dict], list[torch.Tensor]] = lambda tiling: []
    bind: Callable[[list], Launch] | None = None  # Makes the launch of a row that has several programs.


@dataclasses.dataclass(frozen=True)
class Row:
    family: str
    case: str
    program: Callable[..., Any]  # Takes a shape and a tiling. Gives a PrimFunc, or a list of them.
    work: Callable[..., Work]  # Takes a shape.
    shape: dict
    tiny: dict  # What changes in the shape for the simulator.
    tilings: list[dict]  # The first is the program as first written.
    compiled_peer: bool = False  # A peer needs torch.compile, so it is built ahead.

    @property
    def name(self) -> str:
        return f"{self.family} {self.case}"

    def sizes(self, tiny: bool) -> dict:
        return self.shape | self.tiny if tiny else self.shape


def normal(*shape: int, dtype: str = BF16, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * scale).to(getattr(torch, dtype))


def empty(*shape: int, dtype: str = BF16) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")


def integers(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).to(torch.int32).to("cuda")


def copy_of(*moved: torch.Tensor | int) -> dict[str, Launch]:
    """The limit: a copy that reads and writes as many bytes, in all, as these tensors or counts."""
    half = sum(item if isinstance(item, int) else item.nbytes for item in moved) // 2 // 512 * 512
    source, target = torch.randint(256, (half,), dtype=torch.uint8, device="cuda"), empty(half, dtype="uint8")

    def copy() -> None:
        target.copy_(source)

    return {COPY: copy}


def compiled(function: Callable, *arguments: Any, **options: Any) -> Launch:
    build = functools.cache(lambda: torch.compile(function, dynamic=False))
    return lambda: build()(*arguments, **options)


def unchecked(launch: Launch) -> Launch:
    """For a peer whose result is not comparable with the first output."""

    def run() -> None:
        launch()

    return run


def graphed(launch: Launch) -> Launch:
    """Replays the launch as a CUDA graph, which is captured at the first call."""

    @functools.cache
    def capture() -> tuple[torch.cuda.CUDAGraph, Any]:
        launch()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = launch()
        return graph, result

    def replay() -> Any:
        graph, result = capture()
        graph.replay()
        return result

    return replay
