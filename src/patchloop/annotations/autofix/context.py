"""The dependencies that the fixer and the critic share."""

from dataclasses import dataclass

from patchloop.agent import Agent
from patchloop.agent.budget import Budget
from patchloop.annotations.options import AutofixOptions
from patchloop.annotations.store.annotation_store import AnnotationStore

CRITIC_AUTHOR_ID = "patchloop"


@dataclass(frozen=True)
class AutofixContext:
    store: AnnotationStore
    server_url: str
    agent: Agent
    options: AutofixOptions
    critic_budget: Budget  # for all critiques, and for fixing the critic's own annotations
