import json
import re
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from patchloop.context import build_bundle, locate, search
from patchloop.errors import ModelError, PatchloopError
from tests.support.repos import commit_files


@pytest.fixture
def embedded_texts():
    return []


@pytest.fixture
def openai_settings(settings, embedded_texts):
    """Settings for a fake embeddings server, on which "sign" and "password" are synonyms."""

    class EmbeddingsHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            embedded_texts.extend(request["input"])
            texts = request["input"]
            vectors = [[1, 0] if re.search("password|sign", text) else [0, 1] for text in texts]
            data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
            self.send_response(200 if request["model"] == "text-embedding-3-small" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with HTTPServer(("127.0.0.1", 0), EmbeddingsHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        base_url = f"http://127.0.0.1:{server.server_port}/v1"
        yield replace(settings, rag_embed_provider="openai", openai_base_url=base_url)
        server.shutdown()


def list_semantic_matches(files):
    return [file.path for file in files if "alike in meaning" in "".join(file.reasons)]


def get_score(files, path):
    return next(file.score for file in files if file.path == path)


@pytest.mark.slow
async def test_local_model_matches_a_file_with_no_shared_word(shop_repo, settings):
    settings = replace(settings, rag_top_k=1, rag_min_score=0.1)
    issue = "Authentication rejects valid credentials"
    with_rag = await locate(issue, shop_repo, rag=True, settings=settings)
    without_rag = await locate(issue, shop_repo)
    assert list_semantic_matches(with_rag) == ["shop/login.py"]
    assert get_score(with_rag, "shop/login.py") > get_score(without_rag, "shop/login.py")


@pytest.mark.slow
async def test_only_new_files_are_embedded_in_overlapping_chunks(
    shop_repo, openai_settings, embedded_texts
):
    files = await locate("sign in", shop_repo, rag=True, settings=openai_settings)
    assert list_semantic_matches(files) == ["shop/login.py"]
    embedded_texts.clear()
    commit_files(shop_repo, {"shop/long.py": "".join(f"{n}\n" for n in range(1, 151))})
    bundle = await build_bundle("sign in", shop_repo, replace(openai_settings, enable_rag=True))
    assert list_semantic_matches(bundle.files) == ["shop/login.py"]
    chunks = [text.split("\n") for text in embedded_texts[1:]]  # the first text is the issue
    line_ranges = [(int(lines[1]), int(lines[-1])) for lines in chunks]
    assert line_ranges == [(1, 80), (61, 140), (121, 150)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"rag_embed_model": "other"}, ModelError, "PATCHLOOP_RAG_EMBED_MODEL"),
        ({"openai_base_url": None}, PatchloopError, "OPENAI_API_KEY"),
        ({"rag_chunk_overlap": 80}, PatchloopError, "less than"),
        ({"rag_embed_provider": "local", "rag_embed_model": "./absent"}, PatchloopError, "load"),
    ],
)
async def test_invalid_settings_raise_an_error_with_the_remedy(
    shop_repo, openai_settings, overrides, error_type, message
):
    with pytest.raises(error_type, match=message):
        await locate("sign in", shop_repo, rag=True, settings=replace(openai_settings, **overrides))


@pytest.mark.parametrize(
    ("max_python", "provider", "message"),
    [
        (sys.version_info[:2], "local", r"^--rag needs numpy\. Run `pip install '\.\[rag\]'`"),
        ((3, 13), "local", r"^--rag needs Python 3\.13, because onnxruntime"),
        ((3, 13), "openai", r"^--rag needs numpy\."),
    ],
)
async def test_missing_dependency_names_the_extra_or_the_python_version(
    shop_repo, settings, monkeypatch, max_python, provider, message
):
    monkeypatch.delitem(sys.modules, "patchloop.context.semantic_search", raising=False)
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.setattr(search, "_MAX_ONNXRUNTIME_PYTHON", max_python)
    settings = replace(settings, rag_embed_provider=provider)
    with pytest.raises(PatchloopError, match=message):
        await locate("sign in", shop_repo, rag=True, settings=settings)
