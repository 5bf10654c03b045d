"""Properties of the scheduler and its blocks, with no model.

A slot of the pretend cache holds its whole prefix, as a key depends on all before it.
"""

from hypothesis import given, settings
from hypothesis import strategies as st

from latentgate_models.text.core.block_pool import BlockPool
from latentgate_models.text.core.scheduler import Scheduler, Sequence

SIZE = 4
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=20)
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.sampled_from("ab"), st.integers(1, 10), st.booleans()),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("step"), st.lists(st.integers(0, 1), max_size=6)),
)


class Simulation:
    def __init__(self, blocks, max_sequences=8, budget=64):
        self.scheduler = Scheduler(BlockPool(blocks, SIZE), max_sequences, budget)
        self.budget, self.slots, self.ends, self.computed = budget, {}, {}, 0

    def add(self, tokens, salt="a", more=1, scoring=False):
        sequence = Sequence(list(tokens), salt, 0 if scoring else None)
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
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= self.budget
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        for source, target in step.copies:
            self.slots |= {(target, i): self.slots.get((source, i)) for i in range(SIZE)}
        for chunk in step.chunks:
            self.slots |= self.prefixes(chunk, chunk.start)
            self.computed += len(chunk.tokens)
        for chunk in step.chunks:
            assert self.prefixes(chunk, 0).items() <= self.slots.items()
        for chunk in step.chunks:
            self.advance(chunk)

    def prefixes(self, chunk, start):
        sequence = chunk.sequence
        tokens = sequence.tokens[: chunk.start] + chunk.tokens
        return {
            (sequence.block_table[i // SIZE], i % SIZE): (sequence.cache_salt, tokens[: i + 1])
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

    def finish(self):
        for _ in range(2000):
            if not self.ends:
                return
            self.step()
        raise AssertionError("the sequences never finished")


@settings(max_examples=400)
@given(
    st.integers(8, 20),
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
