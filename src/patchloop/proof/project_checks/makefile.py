"""The steps of the Makefile's test target, other than the test runners."""

import re
from collections import defaultdict
from collections.abc import Iterator
from shlex import quote
from typing import NamedTuple

from patchloop.proof.project_checks.model import MISSING_PROGRAM_EXIT_CODE, Check, Project
from patchloop.proof.project_checks.steps import (
    attach_replacements,
    find_skip_reason,
    has_effect,
    is_check,
    is_prerequisite,
    join_scripts,
)
from patchloop.proof.toolchains.shell_steps import Step, is_linter, split_steps
from patchloop.proof.toolchains.suite import Suite

_TEST_TARGETS = ("test", "tests", "check")
_RUNNER = re.compile(
    r"\b(py\.?test|gotestsum|ginkgo|jest|vitest|mocha|mvnw?)( |$)|\bnode\b.* --test\b"
    r"|\b(go|cargo( \+\S+)?|npm|pnpm|yarn)( run)? (test|nextest)( |$)"
)
_ASSIGNMENT = re.compile(r"(?:(?:export|override) +)?([\w.-]+) *([:?+]*)= *(.*)")
_RULE = re.compile(r"([^:=]+?) *::?(?!=)([^;=]*)(?:;(.*))?")
_VARIABLE = re.compile(r"\$\$|\$[({]([\w.-]+)[)}]")
_SETUP_TARGET = re.compile(r"(.*[-_])?(install|deploy|publish|release|clean|setup|deps|venv)\b")
_MAX_EXPANSIONS = 5


class _Line(NamedTuple):
    text: str
    is_conditional: bool


class _Makefile:
    def __init__(self, text: str) -> None:
        self.variables = {"MAKE": "make"}
        self.prerequisites: dict[str, list[str]] = defaultdict(list)
        self.recipes: dict[str, list[_Line]] = defaultdict(list)
        targets, depth = list[str](), 0
        text = re.sub(r"(?ms)^define .*?^endef\b", "", text.replace("\r\n", "\n"))
        for line in re.sub(r"[ \t]*\\\n[ \t]*", " ", text).split("\n"):
            recipe, statement = "", line.partition("#")[0].strip()
            if line.startswith("\t"):
                recipe = line.strip()
            elif directive := re.match(r"(ifn?eq|ifn?def|else|endif)\b", statement):
                depth += {"else": 0, "endif": -1}.get(directive[1], 1)
            elif assignment := _ASSIGNMENT.fullmatch(statement):
                self._assign_variable(*assignment.groups())
            elif rule := _RULE.fullmatch(statement):
                targets, recipe = self.expand_variables(rule[1]).split(), (rule[3] or "").strip()
                for target in targets:
                    self.prerequisites[target] += self.expand_variables(rule[2]).split()
            for target in targets if recipe else ():
                self.recipes[target].append(_Line(recipe, depth > 0))

    def _assign_variable(self, name: str, operator: str, value: str) -> None:
        if operator == "+":
            value = f"{self.variables.get(name, '')} {value}".strip()
        if operator != "?" or name not in self.variables:
            self.variables[name] = value

    def expand_variables(self, text: str) -> str:
        """Expand plain references. Functions and unknown variables are left to make."""
        for _ in range(_MAX_EXPANSIONS):
            text = _VARIABLE.sub(lambda match: self.variables.get(match[1], match[0]), text[:9999])
        return text

    def list_steps(self, target: str, visited: set[str]) -> Iterator[tuple[Step, bool]]:
        """Yield each step, and whether it is conditional. Targets that are files are left out."""
        if target in visited or not re.fullmatch(r"[\w-]+", target) or _SETUP_TARGET.match(target):
            return
        visited.add(target)
        for prerequisite in self.prerequisites.get(target, ()):
            yield from self.list_steps(prerequisite, visited)
        for text, is_conditional in self.recipes.get(target, ()):
            script = text.lstrip("@+- \t")
            is_ignored = "-" in text.removesuffix(script)
            for step in split_steps("" if script.startswith("#") else script.replace("$@", target)):
                call = re.fullmatch(r"make((?: [\w-]+)+)", self.expand_variables(step.script))
                if call and " -C" not in call[1] and not is_ignored:
                    for name in call[1].split():
                        yield from self.list_steps(name, visited)
                else:
                    yield step._replace(is_optional=is_ignored or step.is_optional), is_conditional


def find_checks(project: Project) -> Iterator[Check]:
    if not any(suite.command for suite in project.suites):
        old, new = (list(_list_checks(project, is_patched)) for is_patched in (False, True))
        yield from attach_replacements(project, "", old, new)


def _list_checks(project: Project, is_patched: bool) -> Iterator[Check]:
    text = project.read_file("Makefile", is_patched=is_patched)
    makefile = _Makefile(text)
    target = next((name for name in _TEST_TARGETS if name in makefile.prerequisites), "")
    # make takes the variables from the file, which has to be the version that defines the step.
    restore = f"printf %s {quote(text)} >Makefile\n" if "Makefile" in project.change.new else ""
    prerequisites: list[str] = []
    for step, is_conditional in makefile.list_steps(target, set()):
        command = makefile.expand_variables(step.command).lstrip("@")
        skip_reason = find_skip_reason(project, "", command)
        if (_RUNNER.search(command) and not is_linter(command)) or not has_effect(command):
            continue
        skip_reason = skip_reason or ("conditional" if is_conditional else None)
        script = _create_make_script(step.script)
        if is_check(step._replace(command=command)):
            name = makefile.expand_variables(step.script).replace("$$", "$")
            script_with_setup = restore + join_scripts(prerequisites, script)
            yield Check(name, Suite(command="make"), script_with_setup, skip_reason)
        if is_prerequisite(command) and not skip_reason:
            prerequisites.append(script)


def _create_make_script(recipe: str) -> str:
    """Run one line of a recipe with the Makefile's variables, and with its own exit code."""
    rule = quote(f"patchloop-check:\n\t{recipe}\n")
    return (
        f"output=$(printf %s {rule} | make -s -f Makefile -f - patchloop-check 2>&1); code=$?\n"
        "grep -v 'patchloop-check\\] ' <<<\"$output\"\n"
        f"[[ $output != *'] Error {MISSING_PROGRAM_EXIT_CODE}'* ]] ||\n"
        f"code={MISSING_PROGRAM_EXIT_CODE}\n"
        "exit $code"
    )
