"""The base classes that the repository declares, to compare two expected exceptions."""

import functools
import re
from collections.abc import Mapping

from patchloop.languages.registry import find_language
from patchloop.text import decode_text

_CLASS = re.compile(r"class (\w+)\s*(?:\(|extends )([\w., ]+)")


class ClassHierarchy:
    """The files are read at the first query."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    @functools.cached_property
    def _parents(self) -> dict[str, list[str]]:
        return {
            name: re.findall(r"(\w+)(?:,|\s|$)", bases)
            for path in filter(find_language, self._files)
            for name, bases in _CLASS.findall(decode_text(self._files[path]))
        }

    def is_subclass(self, name: str, base_name: str) -> bool:
        ancestors = [name]
        for ancestor in ancestors:
            ancestors += [p for p in self._parents.get(ancestor, []) if p not in ancestors]
        return base_name in ancestors[1:]
