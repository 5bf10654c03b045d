"""Recurrent layers. A program follows one span, for a few channels or a few columns of one head.

The scan goes token by token with its state in registers, so it reads and writes that state once.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentgate_models.ops.recurrent import L2_EPS, STATE_TILE, GatedNorm, StatePlan, TimeSteps
from latentgate_models.ops.reference import ReferenceOps

TOKENS, CHANNELS = 16, 64  # a convolution's tile
COLUMNS = 32  # of a head's state, in one program


class CudaRecurrentOps(ReferenceOps):
    """A part of `CudaOps`."""

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        silu: bool,
        states: Tensor,
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        taps, width = weight.shape
        _causal_conv[len(plan.spans), triton.cdiv(width, CHANNELS)](
            *(x, weight, bias, states, *plan, out, x.stride(0), out.stride(0)),
            *(silu, taps - 1, triton.next_power_of_2(taps), width, TOKENS, CHANNELS),
        )

    def scan_gates(
        self, dt: Tensor, steps: TimeSteps, beta: Tensor | None, log_decay: Tensor, gain: Tensor
    ) -> None:
        rows, heads = dt.shape
        strides = dt.stride(0), 0 if beta is None else beta.stride(0)
        sizes = heads, triton.next_power_of_2(heads)
        _scan_gates[(rows,)](dt, *steps, beta, log_decay, gain, *strides, *sizes)

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        gain: Tensor,
        delta: bool,
        skip: Tensor | None,
        states: Tensor,
        plan: StatePlan,
        out: Tensor,
    ) -> None:
        (_, groups, key_dim), (_, heads, value_dim) = k.shape, v.shape
        strides = (step for each in (q, k, v, log_decay, out) for step in each.stride()[:2])
        _scan[len(plan.spans), heads, triton.cdiv(value_dim, COLUMNS)](
            *(q, k, v, log_decay, gain, skip, states, *plan, out, *strides, gain.stride(0)),
            *states.stride()[:2],
            DELTA=delta,
            DECAY_STEP=int(log_decay.shape[2] > 1),
            GROUP=heads // groups,
            KEY_DIM=key_dim,
            ALL_KEYS=triton.next_power_of_2(key_dim),
            VALUE_DIM=value_dim,
            COLUMNS=COLUMNS,
            TILE=STATE_TILE,
            EPS=L2_EPS,
        )

    def gated_norm(self, x: Tensor, gate: Tensor, config: GatedNorm, out: Tensor) -> None:
        rows, heads, width = x.shape
        weight, eps, *how = config
        strides = (step for each in (x, gate, out) for step in each.stride()[:2])
        _gated_norm[rows, heads](
            *(x, gate, weight, out, eps, *strides, weight.stride(0), *how),
            *(width, triton.next_power_of_2(width)),
            num_warps=1 if width <= 256 else 8,
        )


@triton.jit
def _conv_inputs(
    x: tl.tensor,  # these two point at the program's channels
    history: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    source: tl.tensor,
    x_row: tl.tensor,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Rows before the span's first are in its state."""
    new = tl.load(x + rows.to(tl.int64) * x_row, wanted & (rows >= first), 0.0)
    old = history + (source.to(tl.int64) * KEPT + rows - first + KEPT) * WIDTH
    earliest = tl.where(source >= 0, first - KEPT, first)
    return new.to(tl.float32) + tl.load(old, wanted & (rows < first) & (rows >= earliest), 0.0)


@triton.jit
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    x_row: tl.tensor,
    out_row: tl.tensor,
    SILU: tl.constexpr,
    KEPT: tl.constexpr,
    ALL_KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    span = spans + 4 * tl.program_id(0)
    first, source = tl.load(span), tl.load(span + 1)
    first_save, end_save = tl.load(span + 2), tl.load(span + 3)
    end = tl.load(saves + 2 * end_save - 2, end_save > first_save, 0)
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    x, states, real = x + channels, states + channels, channels < WIDTH
    for start in range(first, end, TOKENS):
        rows = start + tl.arange(0, TOKENS)[:, None]
        inside = (rows < end) & real
        result = tl.zeros((TOKENS, CHANNELS), tl.float32) + tl.load(bias + channels, real, 0.0)
        for tap in tl.static_range(KEPT + 1):
            at = rows + (tap - KEPT)
            inputs = _conv_inputs(x, states, at, inside, first, source, x_row, KEPT, WIDTH)
            result += inputs * tl.load(weight + tap * WIDTH + channels, real, 0.0)
        if SILU:
            result *= tl.sigmoid(result)
        tl.store(out + rows.to(tl.int64) * out_row + channels, result, inside)
    lines = tl.arange(0, ALL_KEPT)[:, None]
    kept = (lines < KEPT) & real
    for save in range(first_save, end_save):
        latest_rows = tl.load(saves + 2 * save) - KEPT + lines
        latest = _conv_inputs(x, states, latest_rows, kept, first, source, x_row, KEPT, WIDTH)
        tl.debug_barrier()  # the last save may overwrite what other threads are still reading
        slot = tl.load(saves + 2 * save + 1).to(tl.int64)
        tl.store(states + (slot * KEPT + lines) * WIDTH, latest, kept)


@triton.jit
def _scan_gates(
    dt: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    beta: tl.tensor,
    log_decay: tl.tensor,
    gain: tl.tensor,
    dt_row: tl.tensor,
    beta_row: tl.tensor,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, ALL_HEADS)
    real = heads < HEADS
    x = tl.load(dt + row * dt_row + heads, real, 0.0).to(tl.float32)
    x += tl.load(bias + heads, real, 0.0)
    small = tl.exp(-tl.abs(x))  # 1 + small would round most of it away
    step = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    step = tl.minimum(tl.maximum(step, low), high)
    tl.store(log_decay + row * HEADS + heads, tl.load(rate + heads, real, 0.0) * step, real)
    if beta is not None:
        step = tl.sigmoid(tl.load(beta + row * beta_row + heads, real, 0.0).to(tl.float32))
    tl.store(gain + row * HEADS + heads, step, real)


@triton.jit
def _scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    gain: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    decay_row: tl.tensor,
    decay_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    gain_row: tl.tensor,
    state_slot: tl.tensor,
    state_head: tl.tensor,
    DELTA: tl.constexpr,
    DECAY_STEP: tl.constexpr,  # 0 where all of a head's keys decay alike
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ALL_KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    first, source = tl.load(span), tl.load(span + 1)
    keys, columns = tl.arange(0, ALL_KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    real_keys, real_columns = keys < KEY_DIM, columns < VALUE_DIM
    tiled = columns // TILE * (KEY_DIM * TILE) + columns % TILE
    place = states + head * state_head + keys[:, None] * TILE + tiled[None, :]
    stored = keys[:, None] < tl.where(source >= 0, KEY_DIM, 0)
    state = tl.load(place + source.to(tl.int64) * state_slot, stored, 0.0)
    q, k = q + head // GROUP * q_head + keys, k + head // GROUP * k_head + keys
    v, out = v + head * v_head + columns, out + head * out_head + columns
    log_decay += head * decay_head + keys * DECAY_STEP
    for save in range(tl.load(span + 2), tl.load(span + 3)):
        end = tl.load(saves + 2 * save)
        for row in range(first, end):
            query = tl.load(q + row * q_row, real_keys, 0.0).to(tl.float32)
            key = tl.load(k + row * k_row, real_keys, 0.0).to(tl.float32)
            value = tl.load(v + row * v_row, real_columns, 0.0).to(tl.float32)
            result = value * (0.0 if skip is None else tl.load(skip + head))
            state *= tl.exp(tl.load(log_decay + row * decay_row, real_keys, 0.0))[:, None]
            if DELTA:
                query *= tl.rsqrt((tl.sum(query * query) + EPS) * KEY_DIM)
                key *= tl.rsqrt(tl.sum(key * key) + EPS)
                value -= tl.sum(state * key[:, None], 0)
            state += key[:, None] * (value * tl.load(gain + row * gain_row + head))[None, :]
            tl.store(out + row * out_row, result + tl.sum(state * query[:, None], 0), real_columns)
        slot = tl.load(saves + 2 * save + 1).to(tl.int64)
        tl.store(place + slot * state_slot, state, real_keys[:, None])
        first = end


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    gate_row: tl.tensor,
    gate_head: tl.tensor,
    out_row: tl.tensor,
    out_head: tl.tensor,
    weight_head: tl.tensor,
    SILU: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_COLUMNS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, ALL_COLUMNS)
    real = columns < WIDTH
    values = tl.load(x + row * x_row + head * x_head + columns, real, 0.0).to(tl.float32)
    z = tl.load(gate + row * gate_row + head * gate_head + columns, real, 0.0).to(tl.float32)
    gated = values * tl.sigmoid(z)
    if SILU:
        gated *= z
    if GATE_FIRST:
        values = gated
    gated *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    gated *= tl.load(weight + head * weight_head + columns, real, 0.0).to(tl.float32)
    tl.store(out + row * out_row + head * out_head + columns, gated, real)
