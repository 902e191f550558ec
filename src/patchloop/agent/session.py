"""`Session`: a conversation with an agent in one working directory."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

from patchloop.agent.backend import Backend, Conversation, SessionConfig
from patchloop.agent.event_queue import EventQueue
from patchloop.agent.permissions import await_if_needed
from patchloop.agent.prompt import File, Prompt
from patchloop.agent.structured_output import OutputSchema
from patchloop.agent.tracing import start_span
from patchloop.errors import Aborted, PatchloopError
from patchloop.events import Done, Emit, Event, Failed, Reply, Usage
from patchloop.text import encode_text

type EventHandler = Callable[[Event], object]

log = logging.getLogger("patchloop")


class PromptOptions(TypedDict, total=False):
    files: Sequence[str | Path | File]  # paths are relative to the session's directory
    images: Sequence[str | Path | File]
    context: str
    temperature: float
    model: str
    max_tokens: int
    stop: Sequence[str]  # the reply's text ends before the first of these


class Session:
    """Open it with `async with` or `await`. Turns run one at a time."""

    def __init__(
        self,
        backend: Backend,
        get_config: Callable[[], Awaitable[SessionConfig]],
        handlers: Sequence[EventHandler] = (),
        resume: str | None = None,
    ) -> None:
        self._backend = backend
        self._get_config = get_config
        self._handlers = handlers
        self._resume_id = resume
        self._open_state: tuple[SessionConfig, Conversation] | None = None
        self._is_closed = False
        self._turn_lock = asyncio.Lock()
        self._queues_by_turn: dict[asyncio.Task[Reply[Any]], EventQueue] = {}

    async def open(self) -> Self:
        async with self._turn_lock:
            if self._open_state is None:
                config = await self._get_config()
                self._open_state = (
                    config,
                    await self._backend.open_conversation(config, self._resume_id),
                )
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @property
    def id(self) -> str:
        return self._conversation.id

    @property
    def config(self) -> SessionConfig:
        return self._get_open_state()[0]

    @property
    def folder(self) -> Path:
        return self.config.directory

    @property
    def usage(self) -> Usage:
        """The total usage, including turns before the session was resumed."""
        return self.config.budget.spent

    @property
    def cost_usd(self) -> float | None:
        return self.usage.cost_usd

    @overload
    async def ask(self, text: str, **options: Unpack[PromptOptions]) -> Reply[None]: ...
    @overload
    async def ask[T](
        self, text: str, *, output: type[T], **options: Unpack[PromptOptions]
    ) -> Reply[T]: ...
    async def ask(
        self, text: str, *, output: Any = None, **options: Unpack[PromptOptions]
    ) -> Reply[Any]:
        """Run one turn. With `output`, the reply's `.output` is a validated value of that type."""
        return await collect_reply(self.stream(text, output=output, **options))

    async def stream(
        self, text: str, *, output: Any = None, **options: Unpack[PromptOptions]
    ) -> AsyncGenerator[Event]:
        """Run one turn and yield its events, `Done` last. Closing the stream cancels the turn."""
        if self._open_state is None:
            await self.open()
        if self._is_closed:
            raise PatchloopError(f"The session is closed. Open another with resume='{self.id}'.")
        queue = EventQueue()
        prompt = self._build_prompt(text, output, options, queue)
        for earlier_turn, earlier_queue in list(self._queues_by_turn.items()):
            if earlier_queue.consumer_task is queue.consumer_task:
                await _cancel_turn(earlier_turn)  # this task has abandoned that stream
            earlier_queue.disable_backpressure()
        turn = asyncio.create_task(self._run_turn(prompt, queue.put_event))
        turn.add_done_callback(lambda _: queue.put_event(None))
        turn.add_done_callback(self._queues_by_turn.pop)
        self._queues_by_turn[turn] = queue
        try:
            async for event in queue.iterate_events():
                yield await self._dispatch_event(event)
        finally:
            await _cancel_turn(turn)
        error = Aborted("The turn was aborted.") if turn.cancelled() else turn.exception()
        if isinstance(error, Exception):
            yield await self._dispatch_event(Failed(error))
            raise error
        yield await self._dispatch_event(Done(turn.result()))

    async def transcript(self) -> list[dict[str, Any]]:
        return await self._conversation.get_transcript()

    async def abort(self) -> None:
        """Cancel the running turn, whose caller gets `Aborted`. The session stays usable."""
        await asyncio.gather(*map(_cancel_turn, list(self._queues_by_turn)))

    async def close(self) -> None:
        """Cancel all turns. The conversation stays stored."""
        if self._open_state and not self._is_closed:
            self._is_closed = True
            await self.abort()
            await self._conversation.aclose()

    async def delete(self) -> None:
        await self.close()
        await self._backend.delete_session(self.id)

    @property
    def _conversation(self) -> Conversation:
        return self._get_open_state()[1]

    def _get_open_state(self) -> tuple[SessionConfig, Conversation]:
        if self._open_state is None:
            raise PatchloopError("The session is not open. Use `async with agent.session(…)`.")
        return self._open_state

    async def _run_turn(self, prompt: Prompt, emit: Emit) -> Reply[Any]:
        async with self._turn_lock:
            with start_span("invoke_agent", "patchloop") as span:
                span.set_attribute("gen_ai.conversation.id", self.id)
                reply = await self._conversation.run_turn(prompt, emit)
                span.set_attribute("gen_ai.usage.input_tokens", reply.usage.input_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", reply.usage.output_tokens)
                return reply

    async def _dispatch_event(self, event: Event) -> Event:
        if event.kind not in ("text", "reasoning"):
            level = logging.INFO if event.kind in ("notice", "error") else logging.DEBUG
            log.log(level, "session %s: %.300s", self.id, event)
        for handler in self._handlers:
            await await_if_needed(handler(event))
        return event

    def _build_prompt(
        self, text: str, output: Any, options: PromptOptions, queue: EventQueue
    ) -> Prompt:
        if unknown_names := options.keys() - PromptOptions.__optional_keys__:
            raise TypeError(f"Unknown option: {', '.join(sorted(unknown_names))}")
        for name in ("files", "images", "stop"):
            if isinstance(options.get(name), str | Path | File):
                raise TypeError(f"`{name}` must be a list")
        attachments = [*options.get("files", ()), *options.get("images", ())]
        files = [
            file if isinstance(file, File) else File.from_path(self.folder / file)
            for file in attachments
        ]
        file_texts = [file.prompt_text for file in files if not file.binary_media_type]
        full_text = "\n\n".join(filter(None, [options.get("context"), *file_texts, text]))
        if not full_text.strip() and not files:
            raise PatchloopError("The prompt is empty. Pass `text` or `files`.")
        return Prompt(
            text=encode_text(full_text).decode(),  # replaces lone surrogates
            media=tuple(file for file in files if file.binary_media_type),
            output_schema=None if output is None else OutputSchema(output),
            temperature=options.get("temperature"),
            model=options.get("model"),
            max_tokens=options.get("max_tokens"),
            stop=tuple(filter(None, options.get("stop", ()))),
            create_consumed_marker=queue.create_consumed_marker,
        )


async def collect_reply(events: AsyncGenerator[Event]) -> Reply[Any]:
    """Consume `events` and return the reply of the final `Done` event."""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Done):
                return event.reply
    raise AssertionError("an event stream must end with Done or raise")


async def _cancel_turn(turn: asyncio.Task[Reply[Any]]) -> None:
    if not turn.done():
        if not turn.cancelling():  # a second cancellation would interrupt its cleanup
            turn.cancel()
        await asyncio.wait([turn])
    if not turn.cancelled():
        turn.exception()  # mark it as retrieved, in case the consumer is gone
