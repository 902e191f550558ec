"""The check of the model settings that a worker makes at start-up."""

from dataclasses import replace

import pytest

from patchloop import PatchloopError, Settings
from patchloop.agent.backend_registry import BACKENDS
from patchloop.runs.pipeline import validate_configured_backends


@pytest.mark.parametrize(
    "overrides", [{"model": "ollama/qwen"}, {"opencode_model": "groq/llama"}], ids=str
)
def test_one_configured_backend_is_sufficient(overrides):
    validate_configured_backends(replace(Settings.load(), **overrides))


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({}, "No model is set up"),
        ({"model": "groq/llama"}, "Unknown model"),  # although OpenCode would accept it
        ({"model": "ollama/qwen", "opencode_model": "llama"}, "names no provider"),
    ],
)
def test_invalid_model_settings_are_rejected(overrides, expected_error):
    with pytest.raises(PatchloopError, match=expected_error):
        validate_configured_backends(replace(Settings.load(), **overrides))


def test_registered_backend_with_its_own_model_needs_no_shared_model(monkeypatch):
    backend_path = "tests.agent.samples.scripted_backend:ScriptedBackend"
    monkeypatch.setitem(BACKENDS, "scripted", backend_path)
    validate_configured_backends(Settings.load())
