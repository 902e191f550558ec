"""Ask a small model for one fix or one test.

Replies to the same prompt are similar, and each prompt fails on different bugs, so the prompt
variants alternate. Each prompt is short, because the model tends to copy its input.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import PurePosixPath

from patchloop.events import Emit
from patchloop.loop.coders.small_model.definitions import elide_function_bodies
from patchloop.loop.coders.small_model.prompt_files import FileContents, PromptFiles
from patchloop.loop.coders.small_model.splice import splice_fix, splice_test
from patchloop.loop.coders.small_model.suspects import SuspectFunction
from patchloop.loop.prompting import PromptRenderer
from patchloop.loop.sessions import SessionFactory, run_coder_turn

_MAX_WHOLE_FILE_CHARS = 3000  # of a longer file, a fix prompt shows only the suspect function
_MAX_SOURCE_CHARS = 16_000
_BASE_REPLY_TOKENS = 200
_CHARS_PER_TOKEN = 3
_TEMPERATURE = 0.8
_STOP_SEQUENCES = ("```\n\n", "``` \n")  # the end of a code block
_TEST_SIGNATURES = {".py": "def test_issue():", ".go": "func TestIssue(t *testing.T) {"}
# Values of `way` in dictate_fix.md: edit the function, rewrite it, or explain the bug first.
_FIX_VARIANTS = ("mend", "afresh", "mend", "explain")


@dataclass
class CodeGenerator:
    sessions: SessionFactory
    prompts: PromptRenderer
    files: PromptFiles
    emit: Emit
    _session_numbers: Iterator[int] = field(default_factory=lambda: count(1))
    _fix_variants: dict[SuspectFunction | None, Iterator[str]] = field(default_factory=dict)
    _issue_last_flags: Iterator[bool] = field(default_factory=lambda: cycle([True, False]))

    async def generate_fix(
        self, suspect: SuspectFunction | None, feedback: str | None
    ) -> tuple[FileContents, str]:
        """Return the changed source files, and the reply's text before its code."""
        sources = self.files.sources
        variant = next(self._fix_variants.setdefault(suspect, cycle(_FIX_VARIANTS)))
        if suspect:
            text = sources[suspect.path]
            text = text if len(text) <= _MAX_WHOLE_FILE_CHARS else suspect.code
            if variant == "afresh":
                text = elide_function_bodies(suspect.path, text, suspect.name)
            prompt_sources = {suspect.path: text}
        else:
            prompt_sources = _select_sources(sources)
        prompt = self.prompts.render_prompt(
            "dictate_fix", sources=prompt_sources, suspect=suspect, way=variant, objection=feedback
        )
        source_tokens = min(_count_chars(prompt_sources), _MAX_SOURCE_CHARS) // _CHARS_PER_TOKEN
        reply = await self._request_reply(prompt, _BASE_REPLY_TOKENS + source_tokens)
        # The prompt's files come first, because other files may define the same names.
        return splice_fix(reply, prompt_sources | sources), reply.partition("```")[0].strip()

    async def generate_test(self, target: SuspectFunction | None) -> list[FileContents]:
        """Return versions of one new test, for `target` or else for the issue as a whole.

        The prompt never includes a fix, because the model would write a test that agrees with it.
        """
        sources = self.files.sources
        if not (test_path := self.files.get_test_path(target.path if target else None)):
            return []
        test_text = self.files.tests[test_path]
        if target:
            is_method = "." in target.name  # then the prompt needs its class too
            prompt_sources = {target.path: sources[target.path] if is_method else target.code}
        else:
            prompt_sources = _select_sources(sources)
        test_signature = _TEST_SIGNATURES.get(PurePosixPath(test_path).suffix)
        prompt = self.prompts.render_prompt(
            "dictate_test",
            sources={
                path: elide_function_bodies(path, text) for path, text in prompt_sources.items()
            },
            test_path=test_path,
            test_text="" if target and test_signature else test_text,
            first_line=test_signature,
            focus=target,
            issue_last=next(self._issue_last_flags),
        )
        reply = await self._request_reply(prompt, _BASE_REPLY_TOKENS)
        return [{test_path: text} for text in splice_test(reply, test_path, test_text, sources)]

    async def _request_reply(self, prompt: str, max_tokens: int) -> str:
        name = f"writer-{next(self._session_numbers)}"
        options = {"temperature": _TEMPERATURE, "max_tokens": max_tokens, "stop": _STOP_SEQUENCES}
        async with self.sessions.open_session(name, "fast", tools_enabled=False) as session:
            return (await run_coder_turn(session, prompt, self.emit, **options)).text


def _select_sources(sources: FileContents) -> FileContents:
    """Return the first file, and each later one that fits within `_MAX_SOURCE_CHARS`."""
    selected: FileContents = {}
    for path, text in sources.items():
        if not selected or _count_chars(selected) + len(text) <= _MAX_SOURCE_CHARS:
            selected[path] = text
    return selected


def _count_chars(files: FileContents) -> int:
    return sum(map(len, files.values()))
