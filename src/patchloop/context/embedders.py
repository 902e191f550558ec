"""Embed texts as unit vectors, with a local ONNX model or OpenAI's API."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchloop.errors import Interruption, ModelError, PatchloopError
from patchloop.settings import Settings

type Vectors = NDArray[np.float32]

_MAX_LOCAL_TOKENS = 256  # the sequence length that the MiniLM models were trained on
_MAX_OPENAI_CHARS = 6000  # per text
_OPENAI_BATCH_SIZE = 64


def get_model_id(settings: Settings) -> str:
    """Return the name that distinguishes this model's vectors in the cache."""
    if settings.rag_embed_provider == "local":
        return settings.rag_embed_model
    return f"{settings.openai_base_url or 'openai'}/{_get_openai_model(settings)}"


async def embed_texts(texts: Sequence[str], settings: Settings) -> Vectors:
    if settings.rag_embed_provider == "openai":
        vectors = await _request_openai_embeddings(texts, settings)
    else:
        embed_text = await asyncio.to_thread(_load_local_model, settings.rag_embed_model)
        vectors = np.array(await asyncio.to_thread(lambda: [embed_text(text) for text in texts]))
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-9), np.float32)


def _get_openai_model(settings: Settings) -> str:
    is_default = settings.rag_embed_model == Settings.rag_embed_model
    return "text-embedding-3-small" if is_default else settings.rag_embed_model


async def _request_openai_embeddings(texts: Sequence[str], settings: Settings) -> Vectors:
    import openai

    if not (settings.openai_api_key or settings.openai_base_url):
        raise PatchloopError("OpenAI's embeddings need an API key. Set OPENAI_API_KEY.")
    model = _get_openai_model(settings)
    embeddings = []
    async with openai.AsyncOpenAI(
        api_key=settings.openai_api_key or "none",
        base_url=settings.openai_base_url or "https://api.openai.com/v1",
        max_retries=settings.llm_max_retries,
        timeout=settings.llm_timeout,
    ) as client:
        for batch in batched(texts, _OPENAI_BATCH_SIZE, strict=False):
            inputs = [settings.redact_secrets(text)[:_MAX_OPENAI_CHARS] for text in batch]
            try:
                response = await client.embeddings.create(model=model, input=inputs)
                items = sorted(response.data, key=lambda item: item.index)
                embeddings += [item.embedding for item, _ in zip(items, inputs, strict=True)]
            # The SDK does not validate responses, so a malformed one raises a built-in error.
            except (openai.OpenAIError, AttributeError, TypeError, ValueError) as error:
                raise ModelError(
                    f"The embeddings request to {model} failed "
                    f"({settings.redact_secrets(str(error))[:300]}). "
                    "Check the API key and PATCHLOOP_RAG_EMBED_MODEL, or run without --rag."
                ) from error
    return np.array(embeddings, np.float32)


@functools.cache
def _load_local_model(model_name: str) -> Callable[[str], Vectors]:
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer_path = _resolve_model_file(model_name, "tokenizer.json")
    model_path = _resolve_model_file(model_name, "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.padding = tokenizer.truncation = None
        encoder = tokenizer.compile()
        session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    except Exception as error:  # neither library has a base class for its errors
        raise PatchloopError(f"Cannot load `{model_name}` ({error}). Download it again.") from error

    def embed_text(text: str) -> Vectors:
        tokens = list(encoder.encode(text[: 20 * _MAX_LOCAL_TOKENS]).ids)
        # Truncation keeps the final separator token.
        input_ids = np.array([tokens[:-1][: _MAX_LOCAL_TOKENS - 1] + tokens[-1:]], np.int64)
        values = {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids)}
        inputs = {
            model_input.name: values.get(model_input.name, np.zeros_like(input_ids))
            for model_input in session.get_inputs()
        }
        token_vectors = session.run(None, inputs)[0][0]
        return np.asarray(token_vectors.mean(axis=0))

    return embed_text


def _resolve_model_file(model_name: str, filename: str) -> str:
    """`model_name` is a directory, a Hugging Face repository, or one of Xenova's ONNX exports."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    if model_name.startswith(("/", "./", "../", "~")):
        return str(Path(model_name).expanduser() / filename)
    repository = model_name if "/" in model_name else f"Xenova/{model_name}"
    try:
        with suppress(LocalEntryNotFoundError):
            return hf_hub_download(repository, filename, local_files_only=True)
        return hf_hub_download(repository, filename)
    except Exception as error:
        error_type = Interruption if isinstance(error, LocalEntryNotFoundError) else PatchloopError
        raise error_type(
            f"Cannot download {filename} of {repository} from Hugging Face "
            f"({type(error).__name__}). "
            "Check the network and PATCHLOOP_RAG_EMBED_MODEL, or run without --rag."
        ) from error
