"""Data that earlier versions stored must keep its JSON form."""

import json
from pathlib import Path

import msgspec

from patchloop.agent.backends.opencode.conversation import RecordedTurn
from patchloop.agent.backends.opencode.metadata import SessionMetadata
from patchloop.agent.backends.opencode.schemas import parse_session

METADATA = json.loads(Path(__file__).with_name("metadata-1.json").read_text())


def test_session_metadata_round_trips():
    stored = {"other_client": 1, "patchloop": METADATA | {"read_only": True}}
    session = parse_session({"id": "ses_1", "time": {"updated": 0}, "metadata": stored}, "/", [])
    assert SessionMetadata.from_session(session).merge_into({"other_client": 1}) == stored


def test_recorded_turn_round_trips():
    stored = {"text": "Done.", "stuck": "Repeats.", "truncated": True, "steps": [METADATA["usage"]]}
    assert msgspec.to_builtins(msgspec.convert(stored, RecordedTurn)) == stored
