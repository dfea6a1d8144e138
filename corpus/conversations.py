"""Read a conversation, in any of the common layouts, from a record into a list of messages."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from common.errors import UserError

Message = dict[str, str]  # a role and a content

CHAT_ONLY = "\0chat"  # stands in for text_field: read conversations, even from records that also have a text column
# The columns that identify each layout: OpenAI's messages, ShareGPT, Alpaca, and prompt with completion.
LAYOUTS = (("messages",), ("conversations",), ("instruction", "output"), ("prompt", "completion"))
OPTIONAL_COLUMNS = ("input", "system", "history", "tools")
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
UNSUPPORTED = ("tools", "tool_calls", "function_call", "reasoning_content")


class ChatRecord(dict[str, Any]):
    """The columns of a record that hold its conversation."""


class Conversation(NamedTuple):
    messages: list[Message]
    where: str  # the file and line, for errors that only the chat template finds
    opening: int  # a hash of the first question, so that conversations that start alike go to the same split


def chat_columns(field: str, columns: Collection[str], where: str) -> list[str]:
    """The columns that hold a conversation, or none if the record should be read as plain text."""
    by_name = {column.strip().casefold(): column for column in columns}
    if field != CHAT_ONLY and (field != "text" or "text" in by_name):
        return []
    for layout in LAYOUTS:
        if by_name.keys() >= set(layout):
            return [by_name[name] for name in (*layout, *OPTIONAL_COLUMNS) if name in by_name]
    if field == CHAT_ONLY:
        raise no_conversation(where)
    return []


def no_conversation(where: str) -> UserError:
    layouts = "; ".join(" with ".join(layout) for layout in LAYOUTS)
    return UserError(f"{where} has no conversation columns ({layouts}). For plain text, pass --corpus_format=auto.")


def messages_of(columns: ChatRecord, where: str) -> list[Message]:
    record = {name.strip().casefold(): value for name, value in columns.items()}
    check_supported(record, where)

    def turns(value: Any, role: str) -> list[Any]:
        return value if isinstance(value, list) else [{"role": role, "content": value}]

    def list_in(name: str) -> list[Any]:
        value = record.get(name) or []
        try:
            value = json.loads(value) if isinstance(value, str) else value  # a CSV cell holds a list as JSON
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, list):
            raise UserError(f"{where} has a {name} field that is not a list. In a CSV, write the list as JSON.")
        return value

    if "instruction" in record:
        question = "\n\n".join(text_of(record[key], where) for key in ("instruction", "input") if record.get(key))
        pairs = [*list_in("history"), [question, record["output"]]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError(f"{where} has a history that is not a list of [question, answer] pairs.")
        found = [turn for asked, answer in pairs for turn in turns(asked, "user") + turns(answer, "assistant")]
    elif "prompt" in record:
        found = turns(record["prompt"], "user") + turns(record["completion"], "assistant")
    else:
        found = list_in("messages") or list_in("conversations")
    messages = [message_of(turn, where) for turn in found]
    if record.get("system") and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": text_of(record["system"], where)})
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise UserError(f"{where} has no assistant turn, so there is nothing to train on.")
    if "user" not in roles[: roles.index("assistant")]:
        raise UserError(f"{where} has an answer before the first user turn. Remove that answer.")
    if any(message["role"] == "assistant" and not message["content"].strip() for message in messages):
        raise UserError(f"{where} has an empty answer.")
    return messages


def check_supported(fields: dict[str, Any], where: str) -> None:
    found = [key for key in UNSUPPORTED if fields.get(key) not in (None, "", "[]", [])]
    if found := found + ["a weight"] * (fields.get("weight") not in (None, 1)):
        raise UserError(f"{where} has {found[0]}, but only a role and its content are supported. Remove it.")


def message_of(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where} has a turn that is not an object with a role and a content: {turn!r:.40}")
    check_supported(turn, where)
    if (role := str(turn.get("role") or turn.get("from")).lower()) not in ROLES:
        raise UserError(f"{where} has the role {role[:40]!r}. The roles are {', '.join(ROLES)}.")
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    return {"role": ROLES[role], "content": text_of(content, where)}


def text_of(content: Any, where: str) -> str:
    """
    >>> text_of([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}], ""), text_of(42, "")
    ('42', '42')
    """
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(text_of(part.get("text"), where) for part in content)
    if type(content) not in (str, int):
        raise UserError(f"{where} has a turn whose content is not text, but {content!r:.40}")
    return str(content)
