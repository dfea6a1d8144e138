"""Read a conversation, in any of the common layouts, from a record into messages as transformers takes them.

A field that affects training is either used or refused by name. Any other field is metadata, and is ignored.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from nanospark.common.errors import UserError, say_once

# A role and a content, and perhaps a thought, tool calls, or "train": False for an answer that is only context.
Message = dict[str, Any]

CHAT_ONLY = "\0chat"  # stands in for text_field: read conversations, even from records that also have a text column
WHAT_IS_NEEDED = (
    'A conversation needs the turns of a user and an assistant, as in {"messages": [{"role": "user", "content": "Hi"}, '
    '{"role": "assistant", "content": "Hello"}]}. docs/chat.md has the other layouts.'
)

# The names that data sets use for each thing.
TURNS = ("messages", "conversations", "conversation", "chat")
QUESTIONS = ("instruction", "prompt", "question")
PASSAGES = ("input", "context")
ANSWERS = ("output", "completion", "response", "answer", "chosen")
SYSTEMS = ("system", "system_prompt", "system_message")
THOUGHTS = ("reasoning_content", "thinking", "reasoning")
MARKS = ("train", "trainable", "training", "loss", "loss_mask", "weight", "masked")
LABELS = ("label", "kto_tag")
UNSUPPORTED = ("mask", "train_detail", "documents", "image", "images", "audio", "audios", "video", "videos")
OTHERS = ("history", "tools", "functions", "chat_template_kwargs")
COLUMNS = TURNS + QUESTIONS + PASSAGES + ANSWERS + SYSTEMS + THOUGHTS + MARKS + LABELS + UNSUPPORTED + OTHERS
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# One turn of text that is already rendered as ChatML, or in the format of Llama 3 or Gemma.
RENDERED_TURN = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)"
    r"(\w+)(?:<\|end_header_id\|>\n)?\r?\n(.*?)(?:<\|im_end\|>|<\|eot_id\|>|<end_of_turn>)\s*",
    re.DOTALL,
)


class ChatRecord(dict[str, Any]):
    """The columns of a record that hold its conversation."""


class Conversation(NamedTuple):
    messages: list[Message]
    where: str  # the file and line, for errors that only the chat template finds
    variables: dict[str, Any] | None = None  # for the chat template, such as `tools`


def chat_columns(field: str, columns: Collection[str], where: str) -> list[str]:
    """The columns that hold a conversation, or none if the record should be read as plain text."""
    by_name = {column.strip().casefold(): column for column in columns}
    if field != CHAT_ONLY and (field != "text" or "text" in by_name):
        return []
    names = by_name.keys()
    if names & {*TURNS, "chosen"} or (names & set(QUESTIONS + PASSAGES) and names & set(ANSWERS)):
        return [by_name[name] for name in COLUMNS if name in by_name]
    if field == CHAT_ONLY and "text" not in by_name:
        raise no_conversation(where)
    return [by_name["text"]] if field == CHAT_ONLY else []


def no_conversation(where: str) -> UserError:
    return UserError(f"{where} holds no conversation. {WHAT_IS_NEEDED}")


def rendered_turns(text: str) -> list[Message]:
    """The messages of a text that consists of rendered turns and nothing else. Any other text has none."""
    turns, end = [], 0
    while turn := RENDERED_TURN.match(text, end):
        turns.append({"role": turn[1], "content": turn[2]})
        end = turn.end()
    return turns if end and text[end:].strip() in ("", "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>") else []


def text_or_chat(value: Any) -> Any:
    """A text column may hold a conversation too: as a list of turns, as JSON, or already rendered."""
    turns = value
    if isinstance(value, str):
        turns = from_json(value) if value[:80].lstrip().startswith(("[", "{")) else rendered_turns(value)
    if type(turns) is dict and any(are_turns(turns.get(key)) for key in TURNS):
        return ChatRecord({key: turns[key] for key in COLUMNS if key in turns})
    return ChatRecord(messages=turns) if are_turns(turns) else value


def read_conversation(columns: ChatRecord, where: str) -> Conversation | None:
    """None if the record has no answer to train on."""
    record = present_fields(columns, where)
    key = next(filter(record.__contains__, ("text", *TURNS)), "")
    inner = text_or_chat(record.get(key))
    if isinstance(inner, ChatRecord):
        del record[key]
        record |= present_fields(inner, where)
    messages = [message_of(turn, where) for turn in turns_of(record, where)]
    answers = [message for message in messages if message["role"] == "assistant"]
    if not answers:
        raise UserError(f"{where} has no assistant turn, so there is nothing to train on.")
    for key in filter(record.__contains__, MARKS):
        marks = from_json(record[key])
        if isinstance(marks, list):
            if len(marks) not in (len(messages), len(answers)):
                raise UserError(f"{where} has {len(marks)} values in {key}. Give one per turn, or one per answer.")
            marked = zip(messages if len(marks) == len(messages) else answers, marks, strict=True)
        else:
            marked = zip(answers, [marks] * len(answers), strict=True)
        for message, mark in marked:
            apply_mark(message, key, mark, where)
    for key in filter(record.__contains__, THOUGHTS):
        answers[-1].setdefault("reasoning_content", text_of(record[key], where))
    for key in filter(record.__contains__, SYSTEMS):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": text_of(record[key], where)})
    check_all_used(record, messages, where)
    for answer in answers:
        if not answer["content"].strip() and "tool_calls" not in answer:
            answer["train"] = False
    trained = trained_indexes(messages)
    if is_undesirable(record, where) or not trained:
        return None
    if all(message["role"] != "user" for message in messages[: trained[0]]):
        raise UserError(f'{where} has an answer before the first user turn. Remove it, or mark it "train": false.')
    variables = json_field(record, "chat_template_kwargs", dict, where)
    tools = json_field(record, "tools", list, where) or json_field(record, "functions", list, where)
    return Conversation(messages, where, variables | {"tools": list(map(from_json, tools)) or None})


def trained_indexes(messages: list[Message]) -> list[int]:
    return [index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("train", True)]


def present_fields(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """The fields that have a value, by their lower-case names. A table fills the others with null or ""."""
    present = {name.strip().casefold(): value for name, value in fields.items() if value not in (None, "", [])}
    name = next((name for name in UNSUPPORTED if name in present), None)
    if name:
        raise UserError(f"{where} has the field {name}, which is not supported. Remove or rename it.")
    return present


def turns_of(record: dict[str, Any], where: str) -> list[Any]:
    def as_turns(value: Any, role: str) -> list[Any]:
        turns = value if isinstance(value, list) else [value]
        return turns if are_turns(turns) else [{"role": role, "content": value}]

    if "text" in record:
        raise no_conversation(where)
    for key in ("prompt", "completion", "chosen"):  # in a CSV their lists of turns are JSON; other JSON is just text
        cell = from_json(record.get(key))
        if are_turns(cell):
            record[key] = cell
    answer = as_turns(next((record[key] for key in ANSWERS if key in record), ""), "assistant")
    turns: list[Any] = next((json_field(record, key, list, where) for key in TURNS if key in record), [])
    if turns and is_turn(turns[-1]) and role_of(turns[-1], where) == "assistant":
        return list(turns)
    if "chosen" in record:
        say_once("this is preference data: the chosen answers are trained on, and the rejected ones are not used")
        if any(role_of(turn, where) == "user" for turn in answer):  # chosen repeats the prompt
            return answer
    if turns:
        return list(turns) + (answer if record.keys() & set(ANSWERS) else [])
    for pair in json_field(record, "history", list, where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{where} has a history that is not a list of [question, answer] pairs.")
        turns += as_turns(pair[0], "user") + as_turns(pair[1], "assistant")
    parts = [record[key] for key in QUESTIONS if key in record][:1] + [record[key] for key in PASSAGES if key in record]
    if not parts and "chosen" in record:
        raise UserError(f"{where} has a chosen text but no prompt. Add a prompt, or make chosen a list of messages.")
    question = parts[0] if len(parts) == 1 else "\n\n".join(text_of(part, where) for part in parts)
    return [*turns, *(turn | {"train": False} for turn in as_turns(question, "user")), *answer]


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def are_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def role_of(turn: Any, where: str) -> str:
    if not is_turn(turn):
        raise UserError(f"{where} has a turn that is not an object with a role and a content: {turn!r:.40}")
    role = str(turn.get("role") or turn.get("from")).lower()
    if role not in ROLES:
        raise UserError(f"{where} has the role {role[:40]!r}. The roles are {', '.join(ROLES)}.")
    return ROLES[role]


def message_of(turn: Any, where: str) -> Message:
    role, fields = role_of(turn, where), present_fields(turn, where)
    if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise UserError(f"{where} has a turn with no content or value: {turn!r:.40}")
    content = fields.get("content", fields.get("value", ""))
    calls = from_json(fields.get("tool_calls", fields.get("function_call", [])))
    if "function_call" in (turn.get("role"), turn.get("from")):  # ShareGPT's calls are the turn's value
        content, calls = "", from_json(content)
    message: Message = {"role": role, "content": text_of(content, where)}
    message |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    if calls:
        message["tool_calls"] = [tool_call_of(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    for key in filter(fields.__contains__, THOUGHTS):
        message["reasoning_content"] = text_of(fields[key], where)
    for key in filter(fields.__contains__, MARKS):
        apply_mark(message, key, fields[key], where)
    return message


def tool_call_of(call: Any, where: str) -> dict[str, Any]:
    """OpenAI stores a call's arguments as a JSON string, and chat templates expect an object."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"{where} has a tool call that is not an object with a name and arguments: {call!r:.40}")
    function = {"name": function["name"], "arguments": from_json(function.get("arguments") or {})}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": function}


def apply_mark(message: Message, key: str, mark: Any, where: str) -> None:
    mark = from_json(str(mark).lower())
    if mark not in (True, False):  # which also equal 1 and 0
        raise UserError(f"{where} has {key}={mark!r:.40}, but a turn is trained fully or not at all. Use 1 or 0.")
    trains = not mark if key == "masked" else bool(mark)
    if message["role"] == "assistant" and not trains:
        message["train"] = False
    elif message["role"] != "assistant" and trains and key not in ("weight", "masked"):  # those are just defaults
        raise UserError(
            f"{where} has {key} set on a {message['role']} turn, but only answers are trained. Set it to 0."
        )


def is_undesirable(record: dict[str, Any], where: str) -> bool:
    """KTO data marks a bad answer with label: false."""
    labels = [from_json(str(record[key]).lower()) for key in LABELS if key in record]
    if any(label == 0 and label is not False for label in labels):
        raise UserError(f"{where} has the label 0. If that marks a bad answer, write false; if not, rename the column.")
    return False in labels


def check_all_used(record: dict[str, Any], messages: list[Message], where: str) -> None:
    """A record may have two columns for one thing. The second must only repeat text that the conversation has."""
    for key in PASSAGES + SYSTEMS + THOUGHTS + (() if record.keys() & set(TURNS) else QUESTIONS + ANSWERS):
        text = record.get(key)
        if isinstance(text, str) and all(text.strip() not in plain_text(each) for each in messages):
            raise UserError(f"{where} has a column {key} that its conversation does not use. Remove or rename it.")


def from_json(value: Any) -> Any:
    """A CSV cell, and often a data set's column, holds a list or an object as JSON. Other values stay as they are."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def json_field(record: dict[str, Any], key: str, kind: type, where: str) -> Any:
    value = from_json(record.get(key)) or kind()
    if not isinstance(value, kind):
        raise UserError(f"{where} has a {key} field that is not a {kind.__name__}. In a CSV, write it as JSON.")
    return value


def text_of(content: Any, where: str) -> str:
    """
    >>> text_of([{"type": "text", "text": "4"}, {"type": "text", "text": "2"}], ""), text_of(42, "")
    ('42', '42')
    """
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        return "".join(text_of(part.get("text"), where) for part in content)
    if type(content) not in (str, int, float):
        raise UserError(f"{where} has a turn whose content is not text, but {content!r:.40}")
    return str(content)


def plain_text(message: Message) -> str:
    """All the text in a message, for training a tokenizer and for finding copies."""
    calls = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
    return str(message.get("reasoning_content", "") + message["content"] + calls)


def questions_in(conversation: Conversation) -> list[str]:
    return [message["content"].strip() for message in conversation.messages if message["role"] == "user"]


def text_key(text: str) -> int:
    """A hash that ignores white space."""
    letters = "".join(text.split()).encode(errors="replace")
    return len(letters) << 32 | zlib.crc32(letters)


def stock_questions(sample: list[Conversation]) -> list[int]:
    """The keys of user turns that so many conversations share that they say nothing about any one of them."""
    counts = Counter(question for conversation in sample for question in set(questions_in(conversation)))
    return sorted(text_key(question) for question, count in counts.items() if count > max(30, len(sample) / 10))


def first_question(conversation: Conversation, stock: Collection[int]) -> str:
    """The first user turn that is not a greeting or a stock phrase. Conversations that share it share a split."""
    *earlier, last = questions_in(conversation)
    questions = [turn for turn in earlier if len(turn.encode(errors="replace")) > 12 or re.search(r"[\d?]", turn)]
    return next((question for question in (*questions, last) if text_key(question) not in stock), "")
