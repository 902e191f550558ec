import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.loop import Plan


def group_step_indexes(dependencies):
    steps = [
        {"description": str(index), "depends_on": depends_on}
        for index, depends_on in enumerate(dependencies)
    ]
    groups = Plan(summary="", steps=steps).group_steps()
    return [[int(step.description) for step in group] for group in groups]


@pytest.mark.parametrize(
    ("dependencies", "expected"),
    [
        pytest.param([[], [], [0, 1]], [[0, 1], [2]], id="zero-based"),
        pytest.param([[], [], [1, 2]], [[0, 1], [2]], id="one-based"),
        pytest.param([[2], [], []], [[1, 2], [0]], id="forward-reference"),
        pytest.param([[1], [0], []], [[0], [1], [2]], id="cycle"),
        pytest.param([[], [], ["the first"]], [[0], [1], [2]], id="not-a-number"),
        pytest.param([[], [], [0, 7]], [[0], [1], [2]], id="out-of-range"),
    ],
)
def test_steps_are_grouped_by_dependencies(dependencies, expected):
    assert group_step_indexes(dependencies) == expected


def test_steps_without_depends_on_are_sequential():
    plan = Plan(summary="", steps=[{"description": "a"}, {"description": "b"}])
    assert plan.group_steps() == [[step] for step in plan.steps]


@given(st.lists(st.lists(st.integers(-1, 6), max_size=3), max_size=6))
def test_every_step_is_in_exactly_one_group(dependencies):
    indexes = [index for group in group_step_indexes(dependencies) for index in group]
    assert sorted(indexes) == list(range(len(dependencies)))


@pytest.mark.parametrize("placeholder", ["", "None", "null", "N/A"])
def test_placeholder_decline_reason_is_discarded(placeholder):
    assert Plan(summary="", decline_reason=placeholder).decline_reason is None
