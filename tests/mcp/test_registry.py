import asyncio
import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchloop.errors import PatchloopError
from patchloop.mcp import (
    McpError,
    McpTool,
    Registry,
    RegistryEntry,
    RegistrySnapshot,
    Signal,
    connect,
)
from tests.support.mcp_fake import make_fake_server


def make_tool(name, **overrides):
    return replace(McpTool(name, name, "", '{"type": "object", "title": "T"}', None), **overrides)


class FakeToolSource:
    def __init__(self, *names):
        self.changed = Signal()
        self.current_tools = [make_tool(name) for name in names]
        self.blockers = []  # each one is awaited by one call of `tools`

    async def tools(self):
        tools = list(self.current_tools)
        if self.blockers:
            await self.blockers.pop()()
        return tools


def get_names(snapshot):
    return [entry.name for entry in snapshot.entries]


async def test_new_registry_is_empty_and_starts_no_task():
    initial_tasks = asyncio.all_tasks()
    registry = Registry({"a": FakeToolSource()})
    assert await registry.refresh_changed() == (RegistrySnapshot(0, ()), False)
    assert await registry.refresh() == registry.snapshot() == RegistrySnapshot(1, ())
    assert asyncio.all_tasks() == initial_tasks


@pytest.mark.parametrize(
    ("sources", "risks", "expected_error"),
    [
        ({" ": FakeToolSource()}, {}, "' ' needs a non-empty id"),
        ({"a": None}, {}, "'a' needs .* a `tools` method"),
        ({"a": FakeToolSource()}, {"a": "low"}, "risk of `a`"),
        ({}, {"b": "read"}, "'b' needs"),
    ],
)
def test_invalid_source_is_rejected(sources, risks, expected_error):
    with pytest.raises(PatchloopError, match=expected_error):
        Registry(sources, risks=risks)


async def test_risk_comes_from_the_argument_then_the_source_then_the_default():
    async with connect(make_fake_server(script={"tools": ["c"]}, risk="read")) as client:
        sources = {"a": FakeToolSource("a"), "b": FakeToolSource("b"), "c": client}
        snapshot = await Registry(sources, risks={"b": "write"}).refresh()
    assert [entry.risk for entry in snapshot.entries] == ["privileged", "write", "read"]


@pytest.mark.parametrize(
    ("overrides", "expected_version"),
    [
        ({}, 1),
        ({"schema_json": json.dumps({"title": "T", "type": "object"})}, 1),
        ({"schema_json": '{"type": "object"}'}, 2),
        ({"description": "new"}, 2),
        ({"remote_name": "A"}, 2),
    ],
)
async def test_version_ignores_tool_order_and_schema_key_order(overrides, expected_version):
    source = FakeToolSource("a", "b")
    registry = Registry({"s": source})
    await registry.refresh()
    await registry.changed.wait()
    source.current_tools = [make_tool("b"), make_tool("a", **overrides)]
    assert (await registry.refresh()).version == expected_version
    assert registry.changed.pending == (expected_version == 2)


@given(st.lists(st.lists(st.sampled_from("abc"), unique=True), min_size=1))
def test_version_counts_the_changes(name_lists):
    snapshot = RegistrySnapshot()
    for names in name_lists:
        entries = [RegistryEntry("s", "read", make_tool(name)) for name in names]
        snapshot = snapshot.replace_entries(entries)
    change_count = sum(set(old) != set(new) for old, new in pairwise(name_lists))
    assert (snapshot.version, get_names(snapshot)) == (1 + change_count, sorted(name_lists[-1]))


async def test_failed_refresh_keeps_the_snapshot_and_the_signal():
    other_source = FakeToolSource("z")
    async with connect(make_fake_server(script={"tools": ["change"]})) as client:
        registry = Registry({"other": other_source, "fake": client})
        initial_snapshot = await registry.refresh()
        other_source.current_tools = []
        await initial_snapshot.find("change").tool.call({"cursor": "same"})
        for _ in range(2):
            with pytest.raises(McpError, match="never ends"):
                await registry.refresh_changed()
            assert registry.snapshot() is initial_snapshot
            assert client.changed.pending


async def test_name_conflict_keeps_the_snapshot_until_it_is_resolved():
    source = FakeToolSource("b")
    registry = Registry({"one": FakeToolSource("a"), "two": source})
    initial_snapshot = await registry.refresh()
    source.current_tools = [make_tool("a")]
    source.changed.set()
    with pytest.raises(McpError, match=r"`two`.*one/a"):
        await registry.refresh_changed()
    assert registry.snapshot() is initial_snapshot
    source.current_tools = [make_tool("c")]
    snapshot, was_refreshed = await registry.refresh_changed()
    assert (get_names(snapshot), was_refreshed) == (["a", "c"], True)


async def test_refresh_handles_all_signals_for_its_own_registry_only():
    sources = {"one": FakeToolSource("a"), "two": FakeToolSource("b")}
    first, second = Registry(sources), Registry(sources)
    for source in sources.values():
        source.changed.set()
    results = [await registry.refresh_changed() for registry in (first, first, second)]
    assert [was_refreshed for _, was_refreshed in results] == [True, False, True]


async def test_concurrent_refreshes_end_with_the_newer_list():
    source, release = FakeToolSource("old"), asyncio.Event()
    source.blockers = [release.wait]
    registry = Registry({"s": source})
    first_refresh = asyncio.create_task(registry.refresh())
    await asyncio.sleep(0)
    source.current_tools = [make_tool("new")]
    source.changed.set()
    second_refresh = asyncio.create_task(registry.refresh_changed())
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(first_refresh, second_refresh)
    assert get_names(registry.snapshot()) == ["new"]
