"""A conversation in one OpenCode session. The journal records each turn as a single step."""

import asyncio
import json
import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from patchloop.agent.backend import SessionConfig
from patchloop.agent.backends.opencode.api import OpenCodeApi, list_descendant_sessions
from patchloop.agent.backends.opencode.directory import DirectoryContext
from patchloop.agent.backends.opencode.metadata import SessionMetadata, compute_total_usage
from patchloop.agent.backends.opencode.models import ModelSelector, to_server_model_name
from patchloop.agent.backends.opencode.options import OpenCodeOptions
from patchloop.agent.backends.opencode.permissions import ToolCallAuthorizer
from patchloop.agent.backends.opencode.schemas import PromptRequest, ServerSession
from patchloop.agent.backends.opencode.server_pool import OpenCodeServerPool
from patchloop.agent.backends.opencode.session_rules import (
    build_session_rules,
    list_allowed_v1_subagents,
)
from patchloop.agent.backends.opencode.turn import CLEANUP_TIMEOUT, FinalText, OpenCodeTurn
from patchloop.agent.mcp_tools import build_mcp_tools
from patchloop.agent.prompt import Prompt
from patchloop.agent.proxy.metering import UsageMeter
from patchloop.agent.structured_output import MAX_OUTPUT_ATTEMPTS, OutputSchema
from patchloop.errors import BackendUnavailable, ModelStuck, PatchloopError
from patchloop.events import Emit, Reply, Usage
from patchloop.mcp import Toolbox
from patchloop.settings import Settings
from patchloop.workspace.files import FileAccess
from patchloop.workspace.locks import try_lock

_DEFAULT_TITLE = "New session"  # Without a title, OpenCode makes a paid model call to get one.
_JSON_OUTPUT_INSTRUCTION = (
    "Your final message is your answer, and a program reads it; there is no `answer` tool. "
    "Write nothing in it but one JSON object that fits this JSON Schema:\n"
)
_HISTORY_PREAMBLE = "This conversation began earlier, and the files are as you left them. So far:"
_INTERRUPTED_REPLY = "(You were interrupted, and may have done a part of this.)"


@dataclass
class RecordedTurn:
    """The journal entry of a turn. The field names are stored.

    If both `text` and `stuck` are None, the attempt failed, and a resumed run repeats it.
    """

    text: str | None = None
    stuck: str | None = None  # the message of `ModelStuck`
    truncated: bool = False
    steps: list[Usage] = field(default_factory=list)


@dataclass
class _TurnAttempt:
    """What the journal does not record about an attempt."""

    was_executed: bool = False  # False if the journal replayed it
    error: PatchloopError | None = None


def get_turn_lock_path(settings: Settings, session_id: str) -> Path:
    """The file is empty. Its name is that of earlier versions, which may be running too."""
    return settings.home / "opencode" / "turns" / f"{session_id}.jsonl"


class OpenCodeConversation:
    def __init__(
        self,
        config: SessionConfig,
        *,
        options: OpenCodeOptions,
        settings: Settings,
        models: ModelSelector,
        toolbox: Toolbox,
        get_server_pool: Callable[[], OpenCodeServerPool],
    ) -> None:
        self._config = config
        self._options = options
        self._settings = settings
        self._models = models
        self._toolbox = toolbox
        self._get_server_pool = get_server_pool
        self._id = str(uuid.uuid4())
        self._has_server_session = False  # A fully replayed conversation never creates one.
        self._metadata = SessionMetadata(
            system=config.system_prompt,
            model=config.model,
            agent=config.agent_name,
            budget_usd=config.budget.max_usd,
            read_only=config.permission_checker.read_only,
        )
        self._context: DirectoryContext | None = None
        self._replayed_messages: list[dict[str, Any]] = []

    @property
    def id(self) -> str:
        return self._id

    async def create_session(self) -> None:
        context = await self._acquire_directory()
        context.get_agent(self._metadata.agent)  # Raises for an unknown agent.
        title = self._config.title or _DEFAULT_TITLE
        session = await context.api.create_session(title, self._metadata.merge_into({}))
        self._id, self._has_server_session = session.id, True

    async def resume_session(self, session_id: str) -> None:
        config, context = self._config, await self._acquire_directory()
        session = await context.api.get_session(session_id)
        if session.directory != context.api.directory:
            directory = self._options.path_map.to_host_path(session.directory)
            raise PatchloopError(
                f"An OpenCode session cannot change its directory. Resume it in {directory}."
            )
        stored = SessionMetadata.from_session(session)
        self._metadata = replace(
            self._metadata,
            system=config.system_prompt or stored.system,
            model=config.model or stored.model,
            agent=config.agent_name or stored.agent,
            usage=stored.usage,
        )
        context.get_agent(self._metadata.agent)  # Raises for an unknown agent.
        metadata = self._metadata.merge_into(session.metadata)
        await context.api.update_session(session_id, title=config.title, metadata=metadata)
        self._id, self._has_server_session = session.id, True

    async def run_turn(self, prompt: Prompt, emit: Emit) -> Reply[Any]:
        config, usage = self._config, Usage()
        may_write = config.tools_enabled and not config.permission_checker.read_only
        while True:  # The journal can hold failed attempts before the successful one.
            attempt = _TurnAttempt()
            execute = partial(self._execute_attempt, attempt, prompt, emit)
            turn = await config.steps.run_step("model", RecordedTurn, execute, may_write=may_write)
            usage = sum(turn.steps, usage)
            if attempt.error:
                raise attempt.error
            if not attempt.was_executed:
                self._replay_turn(prompt, turn, emit)
            if turn.stuck:
                raise ModelStuck(turn.stuck)
            if turn.text is not None:
                schema = prompt.output_schema
                output = schema.parse_output(turn.text) if schema else None
                text = prompt.truncate_at_stop(turn.text)
                return Reply(text, output, usage, truncated=turn.truncated)

    async def get_transcript(self) -> list[dict[str, Any]]:
        transcript: list[dict[str, Any]] = [{"role": "system", "text": self._metadata.system or ""}]
        if not self._has_server_session:
            return transcript + self._replayed_messages
        context, authorizer = await self._acquire_directory(), self._create_authorizer()
        for message in await context.api.list_messages(self._id):
            if message.role == "user":
                transcript.append({"role": "user", "text": message.text})
            elif message.role == "assistant":
                calls, results = [], []
                for call in message.tool_calls:
                    name = authorizer.normalize_name(call)
                    output = self._settings.redact_secrets(call.output or "")
                    calls.append({"name": name, "arguments": authorizer.normalize_arguments(call)})
                    results.append({"role": "tool", "tool": name, "text": output})
                transcript.append({"role": "assistant", "text": message.text, "tool_calls": calls})
                transcript += results
        return transcript

    async def aclose(self) -> None:
        context, self._context = self._context, None
        if context is None:
            return
        is_temporary = self._has_server_session and not self._config.persistent
        if is_temporary and not context.server.client.is_unresponsive:
            with suppress(BackendUnavailable, TimeoutError):
                await asyncio.wait_for(context.api.delete_session(self._id), CLEANUP_TIMEOUT)
        await self._get_server_pool().release_directory(context, self)

    def _replay_turn(self, prompt: Prompt, turn: RecordedTurn, emit: Emit) -> None:
        for step_usage in turn.steps:
            self._config.budget.add_usage(step_usage, emit, replayed=True)
        text = _INTERRUPTED_REPLY if turn.text is None else turn.text
        self._replayed_messages += [
            {"role": "user", "text": prompt.text},
            {"role": "assistant", "text": text, "tool_calls": []},
        ]

    async def _execute_attempt(
        self, attempt: _TurnAttempt, prompt: Prompt, emit: Emit
    ) -> RecordedTurn:
        """After a model call, an error goes to `attempt`, so that cost and edits are recorded."""
        attempt.was_executed = True
        self._config.budget.check_limits()
        model = self._select_model(prompt)
        meter = UsageMeter(self._config.budget, model, self._settings, emit)
        turn = RecordedTurn(steps=meter.charges)
        try:
            turn.text, turn.truncated = await self._request_final_text(prompt, model, meter, emit)
        except ModelStuck as error:
            turn.stuck = str(error)
        except PatchloopError as error:
            if not turn.steps:
                raise
            attempt.error = error
        return turn

    def _select_model(self, prompt: Prompt) -> str | None:
        tier = self._config.tier
        model = prompt.model or self._metadata.model or self._models.get_default_model(tier)
        self._models.validate_model(model, tier)
        has_sampling_options = prompt.temperature is not None or prompt.max_tokens
        # Only `Loop` has conversations without tools, and its sampling options are just hints.
        if (
            has_sampling_options
            and self._config.tools_enabled
            and not self._models.is_proxied(model)
        ):
            raise PatchloopError(
                "OpenCode accepts no `temperature` or `max_tokens` with a prompt. Set them in its "
                "config, or use `OpenCode()` with an openai, anthropic or ollama model."
            )
        return model

    async def _request_final_text(
        self, prompt: Prompt, model: str | None, meter: UsageMeter, emit: Emit
    ) -> FinalText:
        text = self._build_prompt_text(prompt)
        async with self._open_turn(prompt, model, meter, emit) as (turn, context):
            server_model = model
            if model and self._models.is_proxied(model):
                server_model = to_server_model_name(model, context.server.configured_models)
            request = PromptRequest(
                text=self._settings.redact_secrets(text) or "See the attachment.",
                media=prompt.media,
                model=server_model,
                agent_name=context.get_agent(self._metadata.agent).name,
                system_prompt=self._metadata.system,
            )
            if prompt.output_schema:
                return await _request_valid_json(turn, request, prompt.output_schema)
            return await turn.send_prompt(request)

    def _build_prompt_text(self, prompt: Prompt) -> str:
        text = prompt.text
        if self._replayed_messages and not self._has_server_session:
            history = "\n".join(
                f"<{message['role']}>\n{message['text']}\n</{message['role']}>"
                for message in self._replayed_messages
            )
            text = f"{_HISTORY_PREAMBLE}\n{history}\n\n{text}"
        if prompt.output_schema:
            text += f"\n\n{_JSON_OUTPUT_INSTRUCTION}{json.dumps(prompt.output_schema.json_schema)}"
        return text

    @asynccontextmanager
    async def _open_turn(
        self, prompt: Prompt, model: str | None, meter: UsageMeter, emit: Emit
    ) -> AsyncIterator[tuple[OpenCodeTurn, DirectoryContext]]:
        if not self._has_server_session:
            await self.create_session()
        config, context = self._config, await self._acquire_directory()
        api, running_turns = context.api, self._get_server_pool().callbacks.turns
        async with self._lock_session(context):
            session = await api.get_session(self._id)
            descendants = await list_descendant_sessions(api, self._id)
            if config.persistent:  # Another process may have run a turn since the last one here.
                stored_usage = compute_total_usage(session, descendants, self._settings)
                if stored_usage.tokens > config.budget.spent.tokens:
                    config.budget.spent = stored_usage
            if prompt.model and not self._metadata.model:
                # Pin the default model, or OpenCode would keep this prompt's for later turns.
                default_model = self._models.get_default_model(config.tier)
                default_model = default_model or await api.get_default_model()
                self._metadata = replace(self._metadata, model=default_model)
            if not self._models.is_proxied(model):
                meter.token_price = await context.get_price(model)
            last_message_ids = {
                each.id: await _fetch_last_message_id(api, each.id)
                for each in (session, *descendants)
            }
            turn = OpenCodeTurn(
                api,
                self._id,
                last_message_ids,
                prompt=prompt,
                model=model,
                authorizer=await self._configure_tools(context, session, last_message_ids, emit),
                meter=meter,
                inactivity_timeout=self._options.timeout,
                emit=emit,
            )
            running_turns.add(turn)
            try:
                async with turn:
                    yield turn, context
            finally:
                running_turns.discard(turn)
                if config.persistent and not context.server.client.is_unresponsive:
                    await self._save_metadata(api, session, prompt)

    @asynccontextmanager
    async def _lock_session(self, context: DirectoryContext) -> AsyncIterator[None]:
        """Raise if the session is busy: a second prompt would join the other caller's turn."""
        if not self._config.persistent:
            yield
        elif context.server.process:
            with try_lock(get_turn_lock_path(self._settings, self._id)) as is_acquired:
                if not is_acquired:
                    raise PatchloopError(
                        f"Session {self._id} is in a turn elsewhere. Wait for that turn to end."
                    )
                yield
        elif await _is_turn_running(context.api, self._id):
            raise PatchloopError(
                f"Session {self._id} is in a turn elsewhere. "
                "Wait for that turn to end, or stop it with `OpenCode.abort`."
            )
        else:
            yield

    async def _configure_tools(
        self,
        context: DirectoryContext,
        session: ServerSession,
        session_ids: Collection[str],
        emit: Emit,
    ) -> ToolCallAuthorizer:
        """Register the tools and set the session's rules. Return the authorizer for the turn."""
        config, server = self._config, context.server
        checker = config.permission_checker
        authorizer = replace(
            self._create_authorizer(), session_ids=session_ids, hidden_paths=server.hidden_paths
        )
        if config.tools_enabled:
            function_tools = [
                replace(tool, offered=checker.may_allow_action(tool.build_action({})))
                for tool in config.function_tools
            ]
            mcp_tools = await build_mcp_tools(self._toolbox, checker, emit)
            bridged_tools, external_servers = await context.register_tools(
                function_tools, mcp_tools, self._get_server_pool().callbacks
            )
            authorizer = replace(
                authorizer, bridged_tools=bridged_tools, external_servers=external_servers
            )
            if server.is_v1:
                subagents = list_allowed_v1_subagents(checker, context.agents, external_servers)
                authorizer = replace(authorizer, allowed_subagents=subagents)
        offered_tools = {name for name, tool in authorizer.bridged_tools.items() if tool.offered}
        withheld_tools = [
            name for name in context.registered_tool_names if name not in offered_tools
        ]
        if server.process:
            withheld_tools += ["skill"] if shutil.which("rg") else ["skill", "grep", "glob"]
        rules = build_session_rules(config, context.get_agent(self._metadata.agent), withheld_tools)
        await context.api.set_session_rules(session, rules)
        return authorizer

    def _create_authorizer(self) -> ToolCallAuthorizer:
        return ToolCallAuthorizer(
            config=self._config,
            files=FileAccess(self._config.directory, self._settings),
            path_map=self._options.path_map,
            uses_sandbox=self._options.starts_server,
        )

    async def _save_metadata(
        self, api: OpenCodeApi, session: ServerSession, prompt: Prompt
    ) -> None:
        self._metadata = replace(self._metadata, usage=self._config.budget.spent)
        title = prompt.text.strip()[:60] if session.title == _DEFAULT_TITLE else None
        metadata = self._metadata.merge_into(session.metadata)
        # If this fails, `compute_total_usage` falls back on the server's own counts.
        with suppress(BackendUnavailable, TimeoutError):
            async with asyncio.timeout(CLEANUP_TIMEOUT):
                await api.update_session(self._id, title=title or None, metadata=metadata)

    async def _acquire_directory(self) -> DirectoryContext:
        """Called for each turn: the server may have exited, or a plugin may have been added."""
        pool, previous_context = self._get_server_pool(), self._context
        self._context = context = await pool.acquire_directory(self._config.directory, self)
        if previous_context and previous_context is not context:
            await pool.release_directory(previous_context, self)
        return context


async def _request_valid_json(
    turn: OpenCodeTurn, request: PromptRequest, schema: OutputSchema
) -> FinalText:
    for _ in range(MAX_OUTPUT_ATTEMPTS):
        final_text = await turn.send_prompt(request)
        try:
            schema.parse_output(final_text.text)
        except ValueError as error:
            last_error = error
        else:
            return final_text
        correction = f"Not accepted: {last_error}. Reply again, with nothing but the JSON object."
        request = replace(request, text=correction, media=())
    raise schema.build_failure(last_error)


async def _fetch_last_message_id(api: OpenCodeApi, session_id: str) -> str | None:
    messages = await api.list_messages(session_id, limit=1)
    return messages[0].id if messages else None


async def _is_turn_running(api: OpenCodeApi, session_id: str) -> bool:
    """The busy status can lag behind the end of a turn, or never be cleared."""
    for _ in range(20):
        if not await api.is_session_busy(session_id):
            return False
        await asyncio.sleep(0.1)
    return not any(message.ends_turn for message in await api.list_messages(session_id, limit=1))
