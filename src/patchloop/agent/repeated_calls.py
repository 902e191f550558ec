"""Detect a model that repeats one tool call and gets the same result."""

from collections import Counter

from patchloop.errors import ModelStuck


class RepeatedCallDetector:
    def __init__(self, max_repeated_calls: int) -> None:
        self._max_repeated_calls = max_repeated_calls
        self._call_counts: Counter[int] = Counter()

    def record_call(self, name: str, arguments: object, output: str, *, failed: bool) -> bool:
        """Count the call, and return whether it has had the same output before."""
        key = hash((name, str(arguments), output))
        if key not in self._call_counts and name in ("edit", "write") and not failed:
            self._call_counts.clear()  # after a file changes, repeating a call is reasonable
        self._call_counts[key] += 1
        return self._call_counts[key] > 1

    def check_limit(self) -> None:
        """Raise `ModelStuck` if any call has been made `max_repeated_calls` times."""
        if max(self._call_counts.values(), default=0) >= self._max_repeated_calls:
            raise ModelStuck("The model keeps making the same call. Try a stronger model.")
