"""The training step against two recorded steps of each official trainer."""

import pytest

from tests.support.reference_case import Case
from tests.support.reference_steps import CASES, VECTORS, replay

assert CASES, f"no cases in {VECTORS}"


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_two_steps_match_the_official_trainer(path):
    replay(Case(path), "cpu")
