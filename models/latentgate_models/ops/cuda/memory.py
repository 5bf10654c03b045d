"""How much of a GPU's memory a model may still take."""

import torch


def spare_bytes(device: torch.device, fraction: float) -> int:
    """What is free, within a `fraction` of the whole; other models may not have taken theirs."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(fraction * total) - torch.cuda.memory_reserved(device))
