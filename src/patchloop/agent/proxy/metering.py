"""Charges each model call of an external agent to the budget, exactly once."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from patchloop.agent.budget import Budget
from patchloop.events import Emit, Usage
from patchloop.models.prices import CHARS_PER_TOKEN, PRICE_CHECK_INTERVAL_CHARS, add_price
from patchloop.settings import Settings

_USAGE_REPORT_TIMEOUT = 1.0


class TokenPrice(NamedTuple):
    """US dollars per million tokens."""

    input: float = 0
    output: float = 0


def ensure_price(usage: Usage, model: str | None, settings: Settings) -> Usage:
    """Use patchloop's price list if `usage` has no cost: agents report 0 for unknown models."""
    if usage.priced_usd:
        return replace(usage, steps=1)
    return add_price(model or "", usage, settings)


@dataclass
class _PendingModelCall:
    """A call whose usage the agent has not reported yet."""

    input_chars: int = 0
    output_chars: int = 0
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class UsageMeter:
    """Meters one turn. Each session, including a subagent's, has at most one pending call."""

    def __init__(self, budget: Budget, model: str | None, settings: Settings, emit: Emit) -> None:
        self.charges: list[Usage] = []
        self.token_price = TokenPrice()  # the agent's own price, for estimates
        self._budget = budget
        self._model = model
        self._settings = settings
        self._emit = emit
        self._pending_calls: dict[str, _PendingModelCall] = {}
        self._finished_message_ids: set[str] = set()

    def start_call(self, session_id: str, input_chars: int) -> None:
        self._pending_calls[session_id] = _PendingModelCall(input_chars)

    def record_output(self, session_id: str, message_id: str, text: str) -> None:
        """Raise `BudgetExceeded` once the streamed output costs more than the remaining budget."""
        if message_id in self._finished_message_ids:
            return
        call = self._pending_calls.setdefault(session_id, _PendingModelCall())
        previous_interval = call.output_chars // PRICE_CHECK_INTERVAL_CHARS
        call.output_chars += len(text)
        if call.output_chars // PRICE_CHECK_INTERVAL_CHARS > previous_interval:
            output_usage = self._estimate_usage(0, call.output_chars)
            cost_usd = ensure_price(output_usage, self._model, self._settings).priced_usd
            if cost_usd > self._budget.remaining_usd:
                self.abort_call(session_id)
                self._budget.check_limits()

    def finish_call(
        self,
        session_id: str,
        message_id: str,
        usage: Usage,
        *,
        model: str | None,
        has_next_call: bool,
    ) -> None:
        """Charge the reported `usage`, or an estimate if it has no tokens. Ignore duplicates."""
        if message_id in self._finished_message_ids:
            return
        self._finished_message_ids.add(message_id)
        call = self._pending_calls.pop(session_id, _PendingModelCall())
        call.finished.set()
        if not usage.tokens:
            usage = self._estimate_usage(call.input_chars, call.output_chars)
        if usage.tokens or has_next_call:  # An empty call in a tool loop counts towards max_steps.
            self._charge_usage(usage, model)

    def abort_call(self, session_id: str) -> None:
        """Charge an estimate: the agent reports no usage, but the provider bills the call."""
        if call := self._pending_calls.pop(session_id, None):
            call.finished.set()
            if (usage := self._estimate_usage(call.input_chars, call.output_chars)).tokens:
                self._charge_usage(usage, self._model)

    def abort_pending_calls(self) -> None:
        for session_id in list(self._pending_calls):
            self.abort_call(session_id)

    async def wait_until_charged(self, session_id: str) -> bool:
        """Wait briefly for the usage of the session's last call. Return whether it was charged."""
        if call := self._pending_calls.get(session_id):
            with suppress(TimeoutError):
                await asyncio.wait_for(call.finished.wait(), _USAGE_REPORT_TIMEOUT)
        return session_id not in self._pending_calls

    def _estimate_usage(self, input_chars: int, output_chars: int) -> Usage:
        input_tokens = input_chars // CHARS_PER_TOKEN
        output_tokens = output_chars // CHARS_PER_TOKEN
        price = self.token_price
        cost_usd = (input_tokens * price.input + output_tokens * price.output) / 1e6
        return Usage(input_tokens, output_tokens, priced_usd=cost_usd)

    def _charge_usage(self, usage: Usage, model: str | None) -> None:
        priced_usage = ensure_price(usage, model, self._settings)
        self.charges.append(priced_usage)
        self._budget.add_usage(priced_usage, self._emit)
