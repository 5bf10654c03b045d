"""The training loop that every stage shares. It resumes from the stage's file."""

import logging
import random
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)

SAVE_EVERY = 250
WARM_UP = 100
DECAY = 0.4  # the last share of the steps, over which the rate falls to zero


def fit(
    model: nn.Module,
    losses: Callable[[int], dict[str, Tensor]],
    *,
    steps: int,
    rate: float,
    file: Path,
) -> None:
    """Minimise the sum of `losses(step)`, then freeze `model`."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    done = 0
    if file.exists():
        saved = torch.load(file, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
    began = time.monotonic()
    for step in range(done, steps):
        # Seeding each step makes a resumed run draw the same batches as an unbroken one.
        random.seed(step)
        torch.manual_seed(step)
        share = min((step + 1) / WARM_UP, 1, (steps - step) / (DECAY * steps))
        optimizer.param_groups[0]["lr"] = rate * share
        terms = losses(step)
        torch.stack(list(terms.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == steps:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"done": step + 1}, partial := file.with_suffix(".partial"))
            partial.replace(file)
            left = (time.monotonic() - began) / (step + 1 - done) * (steps - step - 1)
            values = ", ".join(f"{name} {value.item():.4f}" for name, value in terms.items())
            log.info("%s %d/%d, %.0f s left: %s", file.stem, step + 1, steps, left, values)
    model.eval().requires_grad_(False)
