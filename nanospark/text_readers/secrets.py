"""Keep passwords and keys out of the training text, since a model can repeat what it was trained on.

A file that exists to hold secrets is left out whole. From any other text we cut the keys whose format gives them away.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from nanospark.text_readers.records import KINDS, Document, make_document

HOLDS_SECRETS = "may hold secrets"  # the reason that a listing gives
KEY_FILE = re.compile(r".*\.(pem|key|ppk|env|tfstate|tfstate\.backup|tfvars)|id_(rsa|dsa|ecdsa|ed25519)|kaggle\.json")
# The last word of a name such as db_password.txt or client_secret_123.json.
SECRET_NAME = re.compile(r"(?:^|[^a-z])(secrets?|pass(word|wd)s?|credentials?|creds|token|api.?keys?)[^a-z]*$")
SECRET_FOLDERS = {"secrets", "credentials", "passwords"}
SETTINGS = {"", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml", ".csv", ".tsv"}
BACKUPS = {".bak", ".backup", ".old", ".orig"}
SECRET_SETTING = re.compile(
    r"""(?imx)
    (?:^|[{,]) \s* ["']? [\w.-]* (?: secret | passw(?:or)?d | token | (?:api|access|private|secret)[_-]?key )
    ["']? [ ]* [:=] [ ]* ["']? [^\s"'$<{\[]{8}  # a value, and not a placeholder such as ${TOKEN}
    | \A \s* (?: -----BEGIN [A-Z ]* PRIVATE [ ] KEY | PuTTY-User-Key-File )
    | \A [^\n]* [,;\t] "? (?:login_)? password "? (?:[,;\t]|$)  # a column of a password manager's export
    """
)
SENTENCE = re.compile(r"(?:[^\W\d_]+['’]?[^\W\d_]*[,;.!?]?\s){5,}|[^\x00-\x7f]{4,}")
MAX_SETTINGS_BYTES = 2**20  # a larger JSON file or table is a data set
MIN_CHAPTER_CHARS = 1000  # a shorter passwords.txt is a note of passwords, even if it is written in sentences

# RE2 runs these in linear time. In JSON and in source code, a key's line breaks are written as \n.
PEM_LINES = r"""(?:(?:\\[rn]|[\s"',+>#])*[A-Za-z0-9+/]{40,}=*)+(?:(?:\\[rn]|[\s"',+>#])+[A-Za-z0-9+/=]+){0,2}?"""
PEM_START = r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----(?:(?:\\[rn]|\s)+[A-Za-z-]+: [^\n\\]*)*"
PEM_END = r"""(?:\\[rn]|[\s"',+>#])*-----END [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"""
KEY_FORMATS = {
    "a private key": f"(?:{PEM_START})?{PEM_LINES}{PEM_END}|{PEM_START}{PEM_LINES}",  # it may lack either end
    "GitHub": r"\b(?:gh[pousr]_[A-Za-z0-9]{36,}|github_pat_[A-Za-z0-9]{22}_\w+)",
    "Hugging Face, npm, Stripe": r"\b(?:hf|npm|[rs]k_live)_[A-Za-z0-9]{24,}",
    "OpenAI, Anthropic": r"\bsk-(?:[A-Za-z0-9]{32,}|(?:proj|svcacct|ant)-[\w-]{32,})",
    "GitLab, Slack, PyPI": r"\bglpat-[\w-]{20,}|\b(?:xox[abprs]-\d|pypi-AgEI)[\w-]{28,}",
    "AWS": r"\bA[KS]IA[A-Z0-9]{16}\b|(?i:secret_?access_?key)\W{1,5}[A-Za-z0-9+/]{40}",
    "Google": r"\bAIza[\w-]{35}|\bGOCSPX-[\w-]{28}",
}
ANY_KEY = "|".join(KEY_FORMATS.values())
# Every key above contains one of these. They start with a rare character, so searching for them is much faster.
KEY_HINTS = (
    r"_(?:[A-Za-z0-9]{22}|(?i:access_key))",
    r"-(?:[\w-]{28}|----(?:BEGIN|END) )",
    "glpat-",
    r"A(?:[KS]IA[A-Z0-9]{16}|Iza|ccessKey)",
)


def is_prose(text: str) -> bool:
    return sum(map(len, SENTENCE.findall(text + " "))) > len(text) / 2


def holds_secrets(file: Path, read_start: Callable[[], str]) -> bool:
    """Judge a file by its name and, where that leaves a doubt, by the start of its text.

    >>> holds_secrets(Path("Passwords.txt"), lambda: "bank hunter2"), holds_secrets(Path("secrets.py"), lambda: "a = 1")
    (True, False)
    """
    name, suffix = file.name.lower(), file.suffix.lower()
    stem, *extensions = name.split(".")
    if KEY_FILE.fullmatch(name):
        return True
    if "env" in extensions:  # prod.env.local, unlike process.env.md, is lines of NAME=value
        lines = re.findall(r"(?m)^[^#\s].*", read_start())
        return sum(bool(re.match(r"(export )?\w+=", line)) for line in lines) > len(lines) / 2
    named, is_in_secret_folder = SECRET_NAME.search(stem), file.parent.name.lower() in SECRET_FOLDERS
    is_source_code = suffix not in SETTINGS and suffix not in KINDS and suffix not in BACKUPS
    if (named or is_in_secret_folder) and not is_source_code:
        start = read_start()
        has_title = named and named.start() > 0 and not is_in_secret_folder
        return not (is_prose(start) and (has_title or len(start) >= MIN_CHAPTER_CHARS))
    start = read_start() if suffix in SETTINGS and file.stat().st_size < MAX_SETTINGS_BYTES else ""
    return bool(SECRET_SETTING.search(start)) and not is_prose(start)


def cut_keys(value: Any) -> Any:
    """From a text, or from every text in a conversation."""
    if isinstance(value, dict):
        return {key: cut_keys(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(cut_keys, value))
    if not isinstance(value, str):
        return value
    text = pyarrow.scalar(value.encode(errors="surrogatepass"))
    cut = pyarrow.compute.replace_substring_regex(text, ANY_KEY, "")
    return cut.as_py().decode(errors="surrogatepass")


def rows_that_match(contents: list[bytes], regexes: Iterable[str]) -> set[int]:
    # pyarrow.array would be simpler, but it imports pandas, which takes as long as preparing 15 MB.
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int64)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(contents))]
    array = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(contents), buffers)
    matches = (pyarrow.compute.match_substring_regex(array, regex) for regex in regexes if contents)
    return {row for found in matches for row in pyarrow.compute.indices_nonzero(found).to_pylist()}


def without_keys(documents: list[Document]) -> tuple[list[Document], int]:
    """The documents with their keys cut out, and how many of them had one."""
    contents = [document.content for document in documents]
    hinted = sorted(rows_that_match(contents, KEY_HINTS))
    found = [hinted[index] for index in rows_that_match([contents[row] for row in hinted], [ANY_KEY])]
    cleaned = list(documents)
    for row in found:
        text, _, _, sentence_starts, _, chat = documents[row]
        chat = chat and chat._replace(messages=cut_keys(chat.messages))
        cleaned[row] = make_document(cut_keys(text), "")._replace(chat=chat, sentence_starts=sentence_starts[:1])
    return [document for document in cleaned if document.text], len(found)
