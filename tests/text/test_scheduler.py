"""Properties of the scheduler and its blocks, with no model.

A slot of the pretend cache holds its whole prefix, as a key depends on all before it. So does a
pretend recurrent state.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.text.core.cache_spec import CacheSize
from latentgate_models.text.core.scheduler import MAX_OVERTAKES, MAX_STALL, Scheduler
from latentgate_models.text.core.sequence import Sequence, image_keys
from latentgate_models.text.core.sliding_window import most_window_blocks

SIZE, IMAGE = 4, 7  # tokens
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=20)
actions = st.one_of(
    st.tuples(
        st.just("add"),
        *(prompts, st.sampled_from("ab"), st.integers(1, 10), st.booleans()),
        *(st.sampled_from("ABC"), st.sampled_from("xyz")),
        st.sampled_from([None] * 4 + [(b"cat", 1), (b"dog", 1)]),
    ),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("step"), st.lists(st.integers(0, 1), max_size=6)),
)


def content(sequence, tokens):
    """What the model reads: an image's own values, in place of its tokens."""
    return [*sequence.prompt_keys[: len(tokens)], *tokens[len(sequence.prompt_keys) :]]


class Simulation:
    def __init__(self, blocks, max_sequences=8, budget=64, **more):
        self.size, self.window_slots, self.states = CacheSize(blocks, **more), {}, {}
        self.scheduler = Scheduler.for_cache(self.size, SIZE, max_sequences, budget)
        self.budget, self.slots, self.ends, self.computed = budget, {}, {}, 0

    def add(self, tokens, salt="a", more=1, scoring=False, tenant="A", job="x", image=None):
        sequence = Sequence(list(tokens), salt, 0 if scoring else None, tenant, tenant + job)
        if image:
            digest, start = image
            sequence.bidirectional = [range(start, start + IMAGE)]
            sequence.prompt_keys = [*tokens[:start], *image_keys(digest, IMAGE), *tokens[start:], 1]
            sequence.tokens = [*tokens[:start], *[1] * IMAGE, *tokens[start:], 1]
            tokens = sequence.tokens
        self.ends[sequence] = len(tokens) + more
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, which):
        if self.ends:
            self.remove(list(self.ends)[which % len(self.ends)])

    def remove(self, sequence):
        del self.ends[sequence]
        self.scheduler.remove(sequence)

    def step(self, draft=()):
        for sequence in self.scheduler.running:
            decoding = (
                sequence.computed == len(sequence.tokens) - 1 and sequence.logprobs_from is None
            )
            sequence.draft = list(draft) if decoding else []
        step = self.scheduler.schedule()
        assert bool(step.chunks) == bool(self.ends)
        images = [(chunk, span) for chunk in step.chunks for span in chunk.sequence.bidirectional]
        assert not any(chunk.start + len(chunk.tokens) in span[1:] for chunk, span in images)
        finished = sum(chunk.start < span.stop for chunk, span in images)
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= self.budget + finished * IMAGE
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        for source, target in step.copies:
            self.slots |= {(target, i): self.slots.get((source, i)) for i in range(SIZE)}
        for chunk in step.chunks:
            self.slots |= self.prefixes(chunk, chunk.start)
            self.computed += len(chunk.tokens)
        for chunk in step.chunks:
            assert self.prefixes(chunk, 0).items() <= self.slots.items()
        if self.size.window_blocks:
            self.check_windows(step)
        if self.size.states:
            self.check_states(step)
        for chunk in step.chunks:
            self.advance(chunk)

    def check_windows(self, step):
        for chunk in step.chunks:
            self.window_slots |= self.prefixes(chunk, chunk.start, chunk.sequence.window_table)
        for chunk in step.chunks:
            sequence, first = chunk.sequence, max(chunk.start - self.size.window, 0)
            seen = self.prefixes(chunk, first, sequence.window_table)
            assert seen.items() <= self.window_slots.items()
            assert len(sequence.window_table) == len(sequence.block_table)
            assert first < SIZE * (sequence.window_start + 2), "it keeps a block that it has passed"

    def check_states(self, step):
        saved = {}
        for sequence, start, tokens, _ in step.chunks:
            (source, saves), salt = step.states[sequence], sequence.cache_salt
            before = content(sequence, sequence.tokens[:start])
            assert self.states[source] == (salt, before) if start else source == -1
            assert saves[-1][0] == len(tokens) and source not in dict(saves[:-1]).values()
            assert not (self.size.opaque and (len(saves) > 1 or source not in (-1, saves[0][1])))
            others = {other for each, (other, _) in step.states.items() if each is not sequence}
            for count, slot in saves:
                assert slot not in saved and slot not in others
                saved[slot] = salt, content(sequence, before + tokens[:count])
        self.states |= saved

    def prefixes(self, chunk, start, table=None):
        sequence, table = chunk.sequence, table or chunk.sequence.block_table
        tokens = content(sequence, sequence.tokens[: chunk.start] + chunk.tokens)
        return {
            (table[i // SIZE], i % SIZE): (sequence.cache_salt, tokens[: i + 1])
            for i in range(start, len(tokens))
        }

    def advance(self, chunk):
        sequence, end = chunk.sequence, chunk.start + len(chunk.tokens)
        assert end - chunk.outputs == min(sequence.first_output, end)
        if sequence.logprobs_from is not None:
            done = sequence.computed == len(sequence.tokens)
            sequence.logprobs_from = None if done else max(sequence.logprobs_from, end)
        while sequence.computed == len(sequence.tokens):
            sequence.tokens.append(sum(sequence.tokens[-3:]) % 2)
            if len(sequence.tokens) == self.ends[sequence]:
                self.remove(sequence)
            elif sequence.draft and sequence.draft.pop(0) == sequence.tokens[-1]:
                sequence.computed += 1

    def steps_until_token(self, sequence):
        length = len(sequence.tokens)
        for steps in range(1, 2000):
            self.step()
            if len(sequence.tokens) > length:
                return steps
        raise AssertionError("it never got a token")

    def finish(self):
        for _ in range(2000):
            if not self.ends:
                return
            self.step()
        raise AssertionError("the sequences never finished")


@settings(max_examples=400)
@given(
    st.integers(10, 22),
    st.integers(1, 6),
    st.integers(1, 30),
    st.lists(actions, min_size=8, max_size=50),
)
def test_every_token_reads_its_own_prefix_and_no_block_leaks(blocks, max_sequences, budget, script):
    simulation = Simulation(blocks, max_sequences, budget)
    for name, *arguments in script:
        getattr(simulation, name)(*arguments)
    simulation.finish()
    assert simulation.scheduler.pool.available == blocks
    assert simulation.scheduler.room() == max_sequences


@settings(max_examples=400)
@given(
    st.integers(14, 32),
    st.integers(1, 30),
    st.sampled_from([0, 0, 1, 3, 4, 9]),
    st.integers(0, 8),
    st.sampled_from([0, 1, 2, 3, 6, 20]),
    st.sampled_from([False, False, False, True]),
    st.lists(actions, min_size=8, max_size=50),
)
def test_windows_and_states_hold_each_token_s_own_prefix_and_none_leaks(
    blocks, budget, window, spare, states, opaque, script
):
    window_blocks = window and most_window_blocks(window, budget, SIZE) + spare
    more = {"window": window, "window_blocks": window_blocks, "states": states}
    simulation = Simulation(blocks, 5, budget, **more, opaque=opaque and states > 0)
    for name, *arguments in script:
        if name == "add":  # long enough for snapshots, and often with a prefix in common
            arguments[0] = [1] * 12 + arguments[0]
            if spare < IMAGE / SIZE:
                arguments[-1] = None
        getattr(simulation, name)(*arguments)
    simulation.finish()
    assert all(pool.available == pool.count for pool in simulation.scheduler.cache.pools)


def test_a_long_sequence_runs_in_a_window_s_few_blocks_and_its_prefix_is_reused():
    simulation = Simulation(100, budget=8, window=8, window_blocks=5)
    first = simulation.add(range(300), more=42)
    simulation.finish()
    second = simulation.add(first.tokens)
    simulation.finish()
    assert (second.cached_tokens, simulation.scheduler.preemptions) == (340, 0)


@given(st.integers(1, 200))
def test_recurrent_sequences_that_arrive_together_compute_their_shared_blocks_once(budget):
    simulation = Simulation(100, budget=budget, states=20)
    for own in range(100, 105):
        simulation.add([*range(40), *[own] * 10])
    simulation.finish()
    assert simulation.computed == 40 + 5 * 10


def test_snapshots_serve_a_retry_the_next_turn_another_question_and_a_known_branch():
    simulation = Simulation(900, states=20)

    def cached(tokens, more=1):
        sequence = simulation.add(tokens, more=more)
        simulation.finish()
        return sequence

    first = cached(range(600), more=42)
    assert cached(range(600)).cached_tokens == 592
    assert cached([*first.tokens, 7, 7]).cached_tokens == 640
    assert cached([*range(500), *[7] * 30]).cached_tokens == 344
    assert [cached([*range(100), *[own] * 30]).cached_tokens for own in (7, 8)] == [0, 100]


def test_a_preempted_recurrent_sequence_resumes_from_its_last_block():
    simulation = Simulation(100, max_sequences=2, states=8)
    sequences = [simulation.add([i] * 4, more=40, job=str(i)) for i in range(2)]
    for _ in range(30):
        simulation.step()
    sequences.append(simulation.add([2], tenant="B"))
    simulation.finish()
    assert simulation.scheduler.preemptions == 1
    assert simulation.computed < sum(len(each.tokens) for each in sequences) + SIZE


def test_a_draft_on_recurrent_state_saves_steps():
    simulation = Simulation(20, states=20)
    sequence = simulation.add([0] * 4, more=20)
    simulation.step()
    simulation.step(draft=[0, 0, 1])
    simulation.step(draft=[0, 0, 0])
    assert len(sequence.tokens) == 4 + 1 + 3 + 4


@given(st.integers(1, 64))
def test_sequences_that_arrive_together_compute_their_shared_blocks_once(budget):
    simulation = Simulation(40, budget=budget)
    for own in range(100, 105):
        simulation.add([*range(12), own])
    simulation.finish()
    assert simulation.computed == 12 + 5


@given(prompts, prompts)
def test_reuse_stays_within_a_realm_and_is_exact_to_the_token(first, second):
    simulation = Simulation(40)
    simulation.add(first)
    simulation.finish()
    same, other = simulation.add(second), simulation.add(second, "b")
    simulation.finish()
    published = first[: len(first) // SIZE * SIZE]
    common = next(
        (i for i, t in enumerate(second[:-1]) if published[i : i + 1] != [t]), len(second) - 1
    )
    assert (same.cached_tokens, other.cached_tokens) == (common, 0)


def test_an_image_is_reused_only_by_prompts_with_the_same_image():
    simulation, cached = Simulation(40), []
    for digest in b"cat", b"dog", b"cat":
        sequence = simulation.add([1] * 10, image=(digest, 2))
        simulation.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 2, 16]


def test_an_image_that_the_window_blocks_cannot_hold_does_not_fit():
    scheduler = Simulation(40, budget=8, window=8, window_blocks=6).scheduler
    sequences = [Sequence([1] * 99, bidirectional=[range(20, end)]) for end in (24, 25)]
    assert list(map(scheduler.fits, sequences)) == [True, False]


def test_the_youngest_is_preempted_and_new_work_waits():
    simulation = Simulation(6)
    old, young = simulation.add([1] * 4, more=18), simulation.add([2] * 4, more=18)
    while not simulation.scheduler.preemptions:
        simulation.step()
    simulation.step()
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([old], [young])
    assert simulation.scheduler.room() == 0
    simulation.finish()


def test_a_long_prompt_stalls_no_stream():
    simulation = Simulation(100, budget=8)
    stream = simulation.add([1], more=50)
    simulation.add([2] * 200)
    for count in range(2, 20):
        simulation.step()
        assert len(stream.tokens) == count


FLOODS = {  # (blocks, slots, A's sequences as (prompt length, tokens to write, job))
    "one wide job takes every slot": (400, 8, [(4, 90, "x")] * 32),
    "one wide job takes every block": (48, 32, [(24, 20, "x")] * 16),
    "one long prompt": (400, 8, [(900, 1, "x")]),
    "several long prompts": (900, 8, [(600, 1, job) for job in "uvw"]),
    "many jobs take every slot": (400, 8, [(4, 90, str(i)) for i in range(16)]),
    "one prompt takes every block": (100, 8, [(396, 4, "x")]),
}


@pytest.mark.parametrize(
    ("flood", "tenant"),
    [(flood, "B") for flood in FLOODS] + [(flood, "A") for flood in list(FLOODS)[:4]],
)
def test_a_short_request_waits_for_no_flood(flood, tenant):
    blocks, slots, sequences = FLOODS[flood]
    simulation = Simulation(blocks, slots, budget=32)
    for i, (length, more, job) in enumerate(sequences):
        simulation.add([2 + i] * length, more=more, job=job)
    for _ in range(8):
        simulation.step()
    short = simulation.add([1] * 10, more=5, tenant=tenant, job="short")
    assert [simulation.steps_until_token(short) for _ in range(5)] == [1] * 5
    simulation.finish()


def test_tenants_share_the_token_budget_and_the_slots_equally():
    simulation = Simulation(900, max_sequences=8, budget=64)
    long = [simulation.add([2] * 600, tenant=tenant, salt=tenant) for tenant in "AB"]
    simulation.step()
    assert [sequence.computed for sequence in long] == [32, 32]
    for tenant in "AB":
        for i in range(12):
            simulation.add([3 + i], more=200, tenant=tenant, job=str(i))
        for _ in range(40):
            simulation.step()
    assert sorted(each.tenant for each in simulation.scheduler.running) == list("AAAABBBB")
    assert simulation.scheduler.preemptions == 4
    assert simulation.scheduler.backlogged() == {"A", "B"}


def test_a_wide_job_leaves_its_tenant_free_to_send_another():
    simulation = Simulation(100, max_sequences=2)
    for _ in range(5):
        simulation.add([1], more=20)
    assert simulation.scheduler.backlogged() == {"A"}
    simulation.step()
    assert (simulation.scheduler.room(), simulation.scheduler.backlogged()) == (-3, set())


@pytest.mark.parametrize(("tenant", "most"), [("A", 4 * MAX_OVERTAKES), ("B", MAX_STALL + 30)])
def test_a_flow_of_small_requests_does_not_starve_one_that_needs_the_whole_cache(tenant, most):
    simulation = Simulation(20, budget=16)
    simulation.add([1], more=6, tenant=tenant, job="first")
    simulation.step()
    large = simulation.add([2] * 78, more=2)
    for i in range(most):
        if i % 2:
            simulation.add([3 + i], more=6, tenant=tenant, job=str(i))
        simulation.step()
    assert large not in simulation.ends


def test_an_image_must_fit_even_after_preemption_late_in_its_reply():
    size = CacheSize(64, window_blocks=most_window_blocks(8, 4, SIZE), window=8)
    scheduler = Scheduler.for_cache(size, SIZE, max_sequences=2, step_tokens=4)
    sequence = Sequence([0] * 9, bidirectional=[range(1, 1 + IMAGE)])
    assert scheduler.fits(sequence, 3) and not scheduler.fits(sequence, 30)
