"""Repository-specific guidance, commands and notes from earlier runs."""

from patchloop.skills.notes import append_notes, get_notes_path
from patchloop.skills.skill import Skill, load_skill

__all__ = ["Skill", "append_notes", "get_notes_path", "load_skill"]
