"""A short, deterministic run of the front-end fuzzers."""

import random

import pytest
from hypothesis import HealthCheck, given, settings

from tests.fuzz.front_end import check_text, load_corpus, mutate_text
from tests.fuzz.spec_texts import STRATEGIES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(("mode", "count"), [("grammar", 150), ("calls", 150)])
def test_generated_text_gives_a_program_or_diagnostics(mode, count):
    fixed = settings(
        max_examples=count, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
    )

    @fixed
    @given(STRATEGIES[mode])
    def check_examples(text):
        check_text(text, mode == "grammar")

    check_examples()


def test_mutated_specs_give_a_program_or_diagnostics():
    rng, texts = random.Random(0), load_corpus()
    assert sum(check_text(mutate_text(rng.choice(texts), rng, texts)) for _ in range(40)) > 0
