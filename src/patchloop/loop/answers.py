"""The structured output of the planner and the reviewer.

Class docstrings and field descriptions become part of the JSON schema that the model receives.
"""

import re
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema, field_validator
from pydantic.json_schema import SkipJsonSchema

MAX_STEPS = 30

_CHECKLIST = {
    "acceptance_criteria": "the change does all that the issue asks",
    "tests": "the tests expect what the issue expects",
    "api_kept": "no public interface breaks unless the issue asks",
    "style": "it reads like the code around it",
    "error_messages": "new error messages, if any, are clear",
}


def _coerce_to_list(value: Any) -> Any:
    return [] if value in (None, "") else [value] if isinstance(value, str | int) else value


StringList = Annotated[list[str], BeforeValidator(_coerce_to_list)]


class Step(BaseModel):
    description: str
    files: StringList = []
    depends_on: Annotated[
        list[int | str],
        BeforeValidator(_coerce_to_list),
        WithJsonSchema({"type": "array", "items": {"type": "integer"}}),
    ] = Field(default=[], description="Steps that must be done first; the first step is 0")


class Plan(BaseModel):
    summary: str = Field(description="The cause and the change, in a sentence or two")
    acceptance_criteria: StringList = []
    steps: list[Step] = []
    decline_reason: str | None = Field(default=None, description="Only if nothing should change")
    question: str | None = Field(default=None, description="With it, what to ask the author")

    @field_validator("decline_reason", "question")
    @classmethod
    def _discard_placeholder(cls, text: str | None) -> str | None:
        """Models fill optional fields with words such as "none" or "N/A"."""
        return None if re.fullmatch(r"\W*(none|null|n/?a|no)?\W*", text or "", re.I) else text

    def group_steps(self) -> list[list[Step]]:
        """Return the steps in groups, each of which depends only on the groups before it.

        If the dependencies are missing or invalid, each step is its own group, in listed order.
        """
        sequential_groups = [[step] for step in self.steps]
        if (dependencies := _parse_dependencies(self.steps)) is None:
            return sequential_groups
        sorter = TopologicalSorter(dependencies)
        try:
            sorter.prepare()
        except CycleError:
            return sequential_groups
        groups = []
        while ready_indexes := sorted(sorter.get_ready()):
            groups.append([self.steps[index] for index in ready_indexes])
            sorter.done(*ready_indexes)
        return groups


def _parse_dependencies(steps: list[Step]) -> dict[int, set[int]] | None:
    """Map each step's index to the indexes that it depends on. Return None if any is unusable."""
    if len(steps) > MAX_STEPS or any("depends_on" not in step.model_fields_set for step in steps):
        return None
    if not all(str(number).isdecimal() for step in steps for number in step.depends_on):
        return None
    graph = {index: set(map(int, step.depends_on)) for index, step in enumerate(steps)}
    referenced = set().union(*graph.values())
    has_self_reference = any(index in numbers for index, numbers in graph.items())
    if 0 not in referenced and (len(steps) in referenced or has_self_reference):
        # The model numbered the steps from 1.
        graph = {index: {number - 1 for number in numbers} for index, numbers in graph.items()}
    return None if any(numbers - graph.keys() for numbers in graph.values()) else graph


class Review(BaseModel):
    comments: StringList = Field(default=[], description="What you found, briefly")
    checklist: Annotated[
        dict[str, bool],
        BeforeValidator(lambda value: value or {}),
        WithJsonSchema(
            {
                "type": "object",
                "properties": {
                    name: {"type": "boolean", "description": f"true if {meaning}"}
                    for name, meaning in _CHECKLIST.items()
                },
            }
        ),
    ] = {}
    decision: Literal["approve", "request_changes", "reject"]
    score: SkipJsonSchema[float | None] = None

    @property
    def approved(self) -> bool:
        """Whether the decision is `approve` and every checklist item is met."""
        return self.decision == "approve" and all(self.checklist.values())

    @property
    def feedback(self) -> str:
        unmet_items = [name for name, is_met in self.checklist.items() if not is_met]
        checklist_lines = [f"Not met: {_CHECKLIST.get(name, name)}." for name in unmet_items]
        return "\n".join([*self.comments, *checklist_lines])

    @classmethod
    def of(cls, approved: bool, feedback: str = "", score: float | None = None) -> Review:
        """Build the result of a custom `review` function. `approved=False` requests changes."""
        decision: Any = "approve" if approved else "request_changes"
        return cls(decision=decision, comments=_coerce_to_list(feedback), score=score)
