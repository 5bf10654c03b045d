"""Hashes of a prompt's prefixes, which lead its job to the worker that has them cached."""

from hashlib import sha256

import msgspec

from latentgate_models.contract import Job
from latentgate_models.contract.text import Chat, TextRequest

BLOCK = 64  # bytes, since a gateway has no tokenizer
MAX_BLOCKS = 1 << 14
LAST_BLOCKS = 8


def prefix_hashes(job: Job) -> list[str]:
    """A few dozen at most, shortest first.

    Prefixes end at each of the last blocks, and before those at block counts of three significant
    bits. So a longer prompt shares a hash that covers at least four fifths of the common blocks.
    """
    if not isinstance(request := job.request, TextRequest):
        return []
    prompt = request.prompts[0]
    text = msgspec.json.encode(
        [prompt.tools, prompt.messages] if isinstance(prompt, Chat) else prompt
    )
    blocks = min(len(text) // BLOCK, MAX_BLOCKS)
    spaced = {top << shift for top in range(1, 8) for shift in range(blocks.bit_length())}
    ends = spaced | set(range(blocks - LAST_BLOCKS + 1, blocks + 1))
    digest = sha256(msgspec.json.encode([job.tenant, job.model, request.cache_salt]))
    hashes, start = [], 0
    for end in sorted(end for end in ends if 0 < end <= blocks):
        digest.update(text[start * BLOCK : end * BLOCK])
        hashes.append(digest.hexdigest()[:16])
        start = end
    return hashes
