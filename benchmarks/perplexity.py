"""What each precision's arithmetic costs, against float32 on the same unpacked weights.

python -m benchmarks.perplexity MODEL[=PRECISION]...
"""

import sys
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from latentgate.bench import prose
from latentgate_models.contract.text import Echo
from latentgate_models.loader.hub import locate
from latentgate_models.ops.cpu.backend import CpuOps
from latentgate_models.ops.formats import Fused, Matrix, parts_of
from latentgate_models.ops.rounding import round_weight
from latentgate_models.text.limits import Limits
from latentgate_models.text.load import load_text_engine
from tests.text.checkpoints import job, run

PASSAGES, WORDS = 6, 400


class Float32Ops(CpuOps):
    """Rounds weights as `precision` does, and nothing else."""

    def __init__(self, precision: Any) -> None:
        super().__init__(quantize="none")
        self.rounding = precision

    def pack(self, weight: Matrix, bias: Tensor | None = None, exact: bool = False) -> Any:
        rounded = Fused(tuple(round_weight(part, self.rounding) for part in parts_of(weight)))
        return super().pack(weight if exact else rounded, bias, exact)


def logprobs(model: str, ops: CpuOps) -> Tensor:
    engine, words = load_text_engine(locate(model), ops, Limits(1 << 29), speculate=False), prose()
    texts = [" ".join(islice(words, WORDS)) for _ in range(PASSAGES)]
    logs = run(engine, *(job(str(i), t, 0, echo=True, logprobs=0) for i, t in enumerate(texts)))
    echoes = [event for log in logs for event in log if isinstance(event, Echo)]
    return torch.tensor([each.value for echo in echoes for each in echo.logprobs[1:]])


if __name__ == "__main__":
    for case in sys.argv[1:]:
        model, _, named = case.partition("=")
        precision: Any = named or "auto"
        exact = logprobs(model, Float32Ops(precision))
        ours = logprobs(model, CpuOps(quantize=precision))
        print(
            f"{case}: perplexity {(-ours).mean().exp():.3f},",
            f"in float32 {(-exact).mean().exp():.3f};",
            f"{len(ours)} logprobs differ by {(ours - exact).abs().mean():.4f} on average",
            flush=True,
        )
