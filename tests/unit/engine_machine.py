"""A stateful property: whatever else is submitted, cancelled or forked, a request gets its solo result."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

OPTIONS = st.sampled_from(
    [
        {},
        {"n": 2},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 0.8, "seed": 2, "n": 3, "top_p": 0.9},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
    ]
)


def check_engine(llm, alone, examples):
    """`alone` is the same model with room to spare and no prefix cache."""
    block_size = llm.stats()["block_size"]
    most_new_tokens = block_size + 3
    solo_runs = {}

    def solo(prompt, options, sample):
        key = repr((prompt, options))
        if key not in solo_runs:
            solo_runs[key] = alone.generate(prompt, most_new_tokens, ignore_eos=True, **options)
        return solo_runs[key][sample].token_ids

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.expected = {}
            llm._scheduler.restart([])  # examples must not depend on each other
            llm._pipeline.speculator.restart()

        def unfinished(self):
            return [request for request in self.expected if not request.finished]

        @rule(
            stem=st.integers(1, 2),
            length=st.sampled_from([1, block_size - 1, block_size, block_size + 1, 2 * block_size + 1]),
            count=st.sampled_from([1, 3, most_new_tokens]),
            options=OPTIONS,
        )
        def submit(self, stem, length, count, options):
            prompt = [stem + position % 7 for position in range(length)]  # so that prompts share prefixes
            for sample, request in enumerate(
                llm.submit(prompt, max_new_tokens=count, ignore_eos=True, **options)
            ):
                self.expected[request] = solo(prompt, options, sample)[:count]

        @precondition(unfinished)
        @rule(count=st.integers(1, block_size))
        def step(self, count):
            for _ in range(count):
                llm.step()

        @precondition(unfinished)
        @rule(data=st.data())
        def cancel(self, data):
            llm.cancel(self.pick(data))

        @precondition(unfinished)
        @rule(data=st.data())
        def fork(self, data):
            parent = self.pick(data)
            self.expected[llm.fork(parent)] = self.expected[parent]

        def pick(self, data):
            requests = self.unfinished()
            return requests[data.draw(st.integers(0, len(requests) - 1))]

        @invariant()
        def results_are_those_of_solo_runs(self):
            for request, expected in self.expected.items():
                done = request.completion
                assert done.finish_reason in (None, "length", "cancelled"), done.error
                assert (
                    done.token_ids
                    == expected[: None if done.finish_reason == "length" else len(done.token_ids)]
                )

        def teardown(self):
            for _ in range(100 * block_size * len(self.expected)):
                if not llm.step():
                    break
            assert not self.unfinished()
            self.results_are_those_of_solo_runs()
            assert llm.stats()["free_blocks"] == llm.stats()["num_blocks"]
            assert llm.stats()["free_slots"] == llm.stats()["num_slots"]
            for drafter in llm._pipeline.speculator.drafters:
                assert not drafter.models or drafter.blocks.pool.num_held == 0

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=examples,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
