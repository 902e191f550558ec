"""The input of a loop: an issue or a request in plain text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from patchloop.errors import PatchloopError

MAX_TASK_CHARS = 2_000_000


@dataclass(frozen=True)
class Task:
    title: str
    body: str = ""
    _: KW_ONLY
    context: str = ""  # background, such as an issue's comments
    constraints: Sequence[str] = ()
    number: int | None = None  # the issue number
    url: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.constraints, str):
            object.__setattr__(self, "constraints", (self.constraints,))
        if not self.title.strip():
            raise PatchloopError("The issue is empty. Write what should change on its first line.")
        if len(self.text) > MAX_TASK_CHARS:
            raise PatchloopError(f"The issue is over {MAX_TASK_CHARS:,} characters. Shorten it.")

    @classmethod
    def from_text(cls, text: str) -> Task:
        """Parse plain text or Markdown. The first non-empty line is the title."""
        title, _, body = "\n".join(text.splitlines()).strip().partition("\n")
        body = re.sub(r"\A(===+|---+)[ \t]*$", "", body, flags=re.MULTILINE)
        return cls(re.sub(r"^#+(\s+|$)", "", title).strip(), body.strip("\n"))

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.body, self.context]))

    @property
    def slug(self) -> str:
        decomposed = unicodedata.normalize("NFKD", self.title.lower())
        unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
        return re.sub(r"[^a-z0-9]+", "-", unaccented).strip("-")[:40].strip("-") or "issue"
