"""How much of a GPU's memory a model may still take."""

import torch


def spare_bytes(device: torch.device, share: float) -> int:
    """What is free, within a `share` of the whole; neighbours may not have taken theirs yet."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(share * total) - torch.cuda.memory_reserved(device))
