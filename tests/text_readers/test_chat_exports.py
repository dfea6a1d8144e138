"""People's own chats: made-up exports in the layouts of ChatGPT, Claude, Telegram and WhatsApp."""

import json
import shutil

import pytest
from helpers import ROOT
from test_folders import write

from nanospark.common.errors import UserError
from nanospark.text_readers.sources import Corpus

EXPORTS = ROOT / "tests/inputs/chat/exports"


def turns_in(path, layout="chat"):
    documents = (document for document in Corpus(str(path), layout).documents() if document.text)
    return [[(each["role"], each["content"]) for each in document.chat.messages] for document in documents]


@pytest.mark.parametrize("layout", ["auto", "chat"])
def test_both_exports_give_the_conversations_that_were_shown_and_nothing_else(tmp_path, layout):
    chatgpt = write(shutil.copytree(EXPORTS / "chatgpt", tmp_path / "a"), {"chat.html": "<p>a</p>", "x/b.txt": "b"})
    found = turns_in(chatgpt, layout)
    assert found == turns_in(EXPORTS / "claude", layout) == turns_in(chatgpt / "conversations.json", layout)
    assert [role for role, _ in found[0]] == ["user", "assistant"] * 2
    assert found[0][1][1].startswith("About seven minutes") and "DISCARDED" not in str(found)


def chatgpt_row(*turns):
    mapping = {"0": {"message": None, "parent": None}}
    for number, (role, part, more) in enumerate(turns, 1):
        message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [part]}} | more
        mapping[str(number)] = {"message": message, "parent": str(number - 1)}
    return {"mapping": mapping, "current_node": str(len(turns))}


def test_tools_thoughts_images_and_unanswered_questions_are_left_out(tmp_path):
    used_a_tool = chatgpt_row(
        ("user", "About me", {"metadata": {"is_visually_hidden_from_conversation": True}}),
        ("user", "Weather?", {}),
        ("assistant", "I will look.", {}),
        ("assistant", "search(weather)", {"recipient": "web"}),
        ("tool", "sunny", {}),
        ("assistant", "", {"content": {"content_type": "thoughts", "thoughts": []}}),
        ("assistant", "Sunny.\ue200cite\ue202turn0\ue201", {}),
        ("user", {"content_type": "image_asset_pointer"}, {}),
        ("assistant", "A nice photo.", {}),
    )
    rows = [chatgpt_row(("user", "Hello?", {})), used_a_tool, {"chat_messages": []}]
    write(tmp_path, {"conversations.json": json.dumps(rows)})
    assert turns_in(tmp_path) == [[("user", "Weather?"), ("assistant", "I will look.\n\nSunny.")]]


@pytest.mark.parametrize(("kind", "layout"), [("telegram", "auto"), ("telegram", "chat"), ("whatsapp", "chat")])
def test_a_messengers_export_is_refused_with_what_a_conversation_needs(tmp_path, kind, layout):
    files = {"_chat.txt": "[01/01/25, 10:00:00] A: How long do I boil an egg?\n" * 99}
    if kind == "telegram":
        files["result.json"] = (EXPORTS / "telegram/result.json").read_text()
    with pytest.raises(UserError, match="needs the turns of a user and an assistant") as error:
        list(Corpus(str(write(tmp_path, files)), layout).documents())
    assert "corpus_format" not in str(error.value)
