"""Passwords and keys don't reach the tokens, and text that only talks about them does. Every key here is made up."""

import json

import pytest
from helpers import make_documents, meta_of, prepared, write_jsonl
from office_files import WRITERS
from test_choosing_files import names_in
from test_folders import texts_of, write

from nanospark.text_readers.records import make_document
from nanospark.text_readers.secrets import without_keys

STORY = "When Mary was sent to live with her uncle, everybody said that she was a disagreeable child.\n"
LEFT_OUT = {
    "secrets.txt": "The code of my bank card is 4711 and the safe has the same.",
    "Secrets.json": '{"a": "b"}',
    "secrets/db_password.txt": "hunter2",
    "secrets/smtp": "hunter2",
    "credentials": "[default]\nid = a",
    "passwords.txt": "bank: hunter2\n" * 200,
    "Chrome Passwords.csv": "name,url,username,note\na,b,c,d",
    "export.csv": "name,url,username,password\na,b,c,d",
    "kaggle.json": '{"username": "a", "key": "b"}',
    "token.json": '{"a": "b"}',
    "client_secret_123.json": '{"installed": {}}',
    "client_secret_1-abc.apps.example.json": '{"installed": {"id": "1", "client_secret": "abcdefghijk"}}',
    "settings.yaml": "db:\n  user: me\n  password: abcdefghijk\n",
    "terraform.tfstate": '{"version": 4}',
    "prod.env.local": "# mine\nA=1\nexport B=2\n",
    "PROD.ENV": "A=1",
    "tools/pyvenv.cfg": "home = /usr",
    "tools/bin/activate": "deactivate",
    "desktop.ini": "[.ShellClassInfo]".encode("utf-16"),
    "a.txt:Zone.Identifier": "[ZoneTransfer]",
    "__MACOSX/a.txt": "text",
}
READ = {
    "vite.env.d.ts": '/// <reference types="vite/client" />',
    "process.env.md": "# process.env\n\nIt holds the environment.\n\nPORT=3000\n\nSet it first.",
    "docs/venv/index.md": "# venv",
    "The Secret Garden.txt": "Chapter 1",
    "The Chamber of Secrets.txt": STORY,
    "07-passwords.md": "# Passwords\n\nA good password is long, and you should never use it twice.",
    "passwords.md": STORY * 20,
    "ci.yaml": "token: ${{ secrets.TOKEN }}\nmax_tokens: 100000000\n",
    "token.py": "token = next(tokens)",
}
BODY = ["MIIEvQIBADANBgkq" * 4, "hkiG9w0BAQEFAASC" * 4, "Bk+w/A=="]
PEM = ["-----BEGIN RSA " + "PRIVATE KEY-----", *BODY, "-----END RSA " + "PRIVATE KEY-----"]
KEYS = [
    "\n".join(PEM),
    "\\n".join(PEM),
    "\n    ".join(PEM),
    "\n".join([PEM[0], "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0A", "", *PEM[1:]]),
    "\n".join(PEM[:3]),
    "\n".join(PEM[1:]),
    *(prefix + "aB3" * 12 for prefix in ("ghp_", "hf_", "sk-", "sk-proj-", "sk_live_", "glpat-", "xoxb-1", "npm_")),
    "AKIA" + "AB3C" * 4,
    "aws_secret_access_key = "[4:] + "aB3/" * 10,
    "AIza" + "aB3_-" * 7,
]


def test_files_are_judged_by_their_name_and_their_content(tmp_path):
    assert names_in(write(tmp_path, LEFT_OUT | READ)) == sorted(READ)
    assert names_in(tmp_path, exclude=["!export.csv"]) == sorted([*READ, "export.csv"])


def test_a_document_is_judged_by_its_text(tmp_path):
    WRITERS[".docx"](tmp_path / "Passwords.docx", ["bank: hunter2"])
    WRITERS[".docx"](tmp_path / "The Chamber of Secrets.docx", [STORY.strip()])
    assert names_in(tmp_path) == ["The Chamber of Secrets.docx"]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_a_key_is_cut_and_the_text_around_it_stays(key):
    (document,), n_cut = without_keys([make_document(f"Öne: ({key}) 둘.", "")])
    assert (document.text, n_cut) == ("Öne: () 둘.", 1)


def test_text_that_only_resembles_a_key_stays():
    texts = [f"A key starts with {PEM[0]} and ends with {PEM[-1]}.", "hf_hub_download_with_a_very_long_name(a)"]
    texts += ["the task-" + "a" * 40, "sk-learn-is-a-library-with-a-rather-long-name", "\n".join(BODY), "AKIA is short"]
    documents = [make_document(text, "") for text in texts]
    assert without_keys(documents) == (documents, 0)


@pytest.mark.parametrize("kind", ["long file", "conversations"])
def test_no_key_reaches_the_tokens(tmp_path, data_dir, kind):
    texts = [*make_documents(150), KEYS[0], f"My token is {KEYS[6]}."]
    if kind == "conversations":
        turns = [
            [{"role": "user", "content": f"Why? {text}"}, {"role": "assistant", "content": "So."}] for text in texts
        ]
        write_jsonl(write(tmp_path / "notes", {".keep": ""}) / "a.jsonl", turns)
    else:
        write(tmp_path / "notes", {"a.txt": "\n".join(texts)})
    data = prepared(tmp_path / "notes", tmp_path / "data", tokenizer=data_dir)
    text = json.dumps(texts_of(data, "train") + texts_of(data, "val"))
    assert "My token is ." in text and "MIIE" not in text and "aB3" not in text
    assert meta_of(data)["report"]["dropped"]["documents_with_a_key_cut_out"] == (2 if kind == "conversations" else 1)
