"""Read the conversations that people export from ChatGPT and Claude, and refuse Telegram's."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanospark.common.errors import UserError
from nanospark.text_readers.conversations import WHAT_IS_NEEDED, Message

Turns = Iterator[tuple[str, str | None]]  # a role and its text; None for a turn with an image or a file
CITATION = re.compile("\ue200[^\ue201]*\ue201|【[^】]*†[^】]*】")  # ChatGPT's references to the pages that it has read


class NoAssistant(UserError):
    """The file is intact, but must not be read as plain text either."""


def is_export(file: Path, head: bytes) -> bool:
    return bool(
        re.fullmatch(r"conversations(-\d+)?\.json", file.name) and re.search(rb'"(mapping|chat_messages)"', head)
    )


def exported_messages(row: Any, where: str) -> list[Message] | None:
    """The messages of an exported conversation, which may be none. None if the row is something else."""
    if not isinstance(row, dict):
        return None
    if is_telegram(row):
        raise NoAssistant(f"{where} is from Telegram, where no one is the assistant. {WHAT_IS_NEEDED}")
    try:
        if "mapping" in row and "current_node" in row:
            return as_messages(chatgpt_turns(row))
        return as_messages(claude_turns(row)) if "chat_messages" in row else None
    except (KeyError, TypeError, AttributeError) as error:
        raise NoAssistant(f"{where} is not laid out like an export of ChatGPT or Claude, at {error}.") from None


def is_telegram(row: dict[str, Any]) -> bool:
    """One chat, or the export of a whole account."""
    messages, chats = row.get("messages"), row.get("chats")
    first = messages[0] if isinstance(messages, list) and messages else None
    is_one_chat = isinstance(first, dict) and {"id", "type", "date"} <= first.keys() and "role" not in first
    return is_one_chat or (isinstance(chats, dict) and "list" in chats)


def chatgpt_turns(row: dict[str, Any]) -> Turns:
    """The export is a tree, with a branch for each edited question and discarded answer. We follow the current one."""
    path: dict[str, Any] = {}
    node = row["current_node"]
    while node and node not in path:
        path[node] = row["mapping"][node]["message"]
        node = row["mapping"][node].get("parent")
    for message in filter(None, reversed(path.values())):
        content, metadata = message["content"], message.get("metadata") or {}
        is_hidden = metadata.get("is_visually_hidden_from_conversation") or message.get("weight") == 0
        is_for_a_tool = message.get("recipient", "all") != "all"
        if not (is_hidden or is_for_a_tool) and content["content_type"] in ("text", "multimodal_text"):
            is_text = all(isinstance(part, str) for part in content["parts"]) and not metadata.get("attachments")
            yield message["author"]["role"], CITATION.sub("", "\n".join(content["parts"])) if is_text else None


def claude_turns(row: dict[str, Any]) -> Turns:
    for message in row["chat_messages"]:
        # `text` also holds the thinking and placeholders for tools, so we prefer the parts.
        parts = [part["text"] for part in message.get("content") or () if part["type"] == "text"]
        has_files = message.get("attachments") or message.get("files")
        role = "user" if message["sender"] == "human" else message["sender"]
        yield role, None if has_files else "\n\n".join(parts) or message["text"]


def as_messages(turns: Turns) -> list[Message]:
    """Alternating turns, from a question to an answer. They end at a file, since later answers depend on it."""
    spoken = ((role, text) for role, text in turns if role in ("user", "assistant"))
    readable = itertools.takewhile(lambda turn: turn[1] is not None, spoken)
    filled = ((role, text.strip()) for role, text in readable if text and text.strip())
    messages = [
        {"role": role, "content": "\n\n".join(text for _, text in run)}
        for role, run in itertools.groupby(filled, lambda turn: turn[0])
    ]
    messages = messages[1:] if messages and messages[0]["role"] == "assistant" else messages
    return messages[: len(messages) // 2 * 2]
