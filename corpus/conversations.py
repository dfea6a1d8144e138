"""A record in any of the four common layouts of a conversation, as a list of messages."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from common.errors import UserError

Message = dict[str, str]  # a role and a content

CHAT_ONLY = "\0chat"  # as a text_field: read conversations, even from records that have a text too
# The columns by which a layout is known: messages, ShareGPT, Alpaca, and a prompt with its completion.
LAYOUTS = (("messages",), ("conversations",), ("instruction", "output"), ("prompt", "completion"))
OPTIONAL_COLUMNS = ("input", "system", "history", "tools")
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
UNSUPPORTED = ("tools", "tool_calls", "function_call", "reasoning_content")


class ChatRecord(dict[str, Any]):
    """The `chat_columns` of a record."""


class Conversation(NamedTuple):
    messages: list[Message]
    where: str  # for an error that only a template finds
    opening: int  # a hash of the user's first turn, so that its continuations share a split


def chat_columns(field: str, columns: Collection[str], where: str) -> list[str]:
    """Those that hold a conversation. None where the record is to be read as text."""
    if field != CHAT_ONLY and (field != "text" or "text" in columns):
        return []
    by_name = {column.strip().casefold(): column for column in columns}
    if field != CHAT_ONLY and "text" in by_name:
        return []
    for layout in LAYOUTS:
        if by_name.keys() >= set(layout):
            return [by_name[name] for name in (*layout, *OPTIONAL_COLUMNS) if name in by_name]
    if field == CHAT_ONLY:
        raise no_conversation(where)
    return []


def no_conversation(where: str) -> UserError:
    layouts = "; ".join(" with ".join(layout) for layout in LAYOUTS)
    return UserError(f"{where} holds no conversation, which needs one of: {layouts}. For text, --corpus_format=auto.")


def messages_of(columns: ChatRecord, where: str) -> list[Message]:
    record = {name.strip().casefold(): value for name, value in columns.items()}
    check_supported(record, where)

    def turns(value: Any, role: str) -> list[Any]:
        return value if isinstance(value, list) else [{"role": role, "content": value}]

    def listed(name: str) -> list[Any]:
        value = record.get(name) or []
        try:
            value = json.loads(value) if isinstance(value, str) else value  # a table's cell
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, list):
            raise UserError(f"{where} has {name} that are no list. In a table, write that list as JSON.")
        return value

    if "instruction" in record:
        question = "\n\n".join(text_of(record[key], where) for key in ("instruction", "input") if record.get(key))
        pairs = [*listed("history"), [question, record["output"]]]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError(f"{where} has a history that is no list of [question, answer] pairs.")
        found = [turn for asked, answer in pairs for turn in turns(asked, "user") + turns(answer, "assistant")]
    elif "prompt" in record:
        found = turns(record["prompt"], "user") + turns(record["completion"], "assistant")
    else:
        found = listed("messages") or listed("conversations")
    messages = [message_of(turn, where) for turn in found]
    if record.get("system") and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": text_of(record["system"], where)})
    check_answers(messages, where)
    return messages


def check_supported(fields: dict[str, Any], where: str) -> None:
    found = [key for key in UNSUPPORTED if fields.get(key) not in (None, "", "[]", [])]
    if found := found + ["a weight"] * (fields.get("weight") not in (None, 1)):
        raise UserError(f"{where} has {found[0]}, and only a role and its text are supported. Leave that out.")


def message_of(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where} has a turn that is no object with a role and a content: {turn!r:.40}")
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


def check_answers(messages: list[Message], where: str) -> None:
    roles = [message["role"] for message in messages]
    if "assistant" not in roles:
        raise UserError(f"{where} has no turn of the assistant, and so nothing to learn.")
    if "user" not in roles[: roles.index("assistant")]:
        raise UserError(f"{where} has an answer before any turn of the user. Remove that answer.")
    if any(message["role"] == "assistant" and not message["content"].strip() for message in messages):
        raise UserError(f"{where} has an empty answer.")
