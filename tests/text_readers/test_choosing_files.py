"""The user controls which files a folder gives, and hears about every file that can't be read."""

import csv
import json
import random
import re
import shlex
import shutil
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from helpers import flags, make_documents, meta_of, prepared, write_jsonl
from test_folders import texts_in, write

import prepare
import tokenizer
import train
from config import Config
from nanospark.common.errors import UserError
from nanospark.text_readers.sources import Corpus
from nanospark.text_readers.splits import SplitCorpus

TREE = ["a.py", "b.txt", "foo/keep.txt", "foo/a.py", "foo/bar/c.txt", "src/a.py", "src/b.log", "src/foo/b.txt", "[x] 1"]
PATTERNS = ["*", "*/", "*.py", "foo", "foo/", "/foo", "foo/*", "foo/**", "**/foo", "foo/**/", "src/**/b.*", "**", "**/"]
PATTERNS += ["foo/keep.txt", "?.txt", "[ab].*", "[!a].*", "*[[:digit:]]", r"\[x] 1 ", "f**", "f**/a.py", "/*", "[x", ""]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not on the PATH")


def names_in(path, root=None, **options):
    return sorted(str(file.relative_to(root or path)) for file in Corpus(str(path), **options).files)


def git(folder, *arguments):
    command = ["git", "-c", "core.excludesFile=/dev/null", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@needs_git
def test_gitignore_means_what_it_means_to_git(tmp_path):
    git(write(tmp_path, dict.fromkeys(TREE, "text")), "init")
    chance = random.Random(0)

    def lines():
        return "\n".join("!" * (chance.random() < 0.4) + line for line in chance.sample(PATTERNS, chance.randint(0, 4)))

    cases = [("*\n!*/\n!*.py", ""), ("foo/**\n!foo/keep.txt", ""), ("*.log", ""), ("src/foo/", "")]
    for outer, inner in cases + [(lines(), lines()) for _ in range(120)]:
        write(tmp_path, {".gitignore": outer, "src/.gitignore": inner})
        listed = git(tmp_path, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
        for folder in ("", "src/"):
            expected = sorted(name for name in listed if name in TREE and name.startswith(folder))
            if len(expected) >= (2 if folder else 1):  # of the three in src/; with fewer, rules from above don't apply
                assert names_in(tmp_path / folder, tmp_path) == expected, (outer, inner, folder)


@pytest.mark.parametrize("ignored", ["data/", "data/*", "*.txt"])
def test_a_folder_that_its_repository_ignores_whole_is_read_when_named(tmp_path, ignored):
    write(tmp_path, {".git/HEAD": "", ".gitignore": ignored, "data/a.txt": "text"})
    assert names_in(tmp_path / "data") == ["a.txt"]


def test_rules_from_above_apply_unless_they_leave_out_most_of_the_text(tmp_path):
    books = {f"texts/{n}.txt": "A book. " * 50 for n in range(3)}
    own = {"texts/README.md": "About", "texts/.gitignore": "2.txt", "texts/cover.png": bytes(9000)}
    write(tmp_path, {".git/HEAD": "", **books, **own})
    for above in ("texts/*\n!texts/README.md", "*.txt"):
        write(tmp_path, {".gitignore": above})
        assert names_in(tmp_path / "texts") == ["0.txt", "1.txt", "README.md"]
    write(tmp_path, {".gitignore": "1.txt\n*.png"})
    assert names_in(tmp_path / "texts") == ["0.txt", "README.md"]


PATHS = ["notes/private/", "./private", "./notes/private", "{root}/notes/private", "~/notes/private/*", "link/private"]


@pytest.mark.parametrize("pattern", [*PATHS, "*.{{csv,json}}", "notes/../notes/private"])
def test_exclude_takes_paths_and_braces(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(write(tmp_path, {"notes/a.txt": "text", "notes/private/diary [1].csv": "text\nDear diary"}))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("notes")
    exclude = pattern.format(root=tmp_path)
    for corpus in ("notes/", "link", "notes/**/*"):
        assert [file.name for file in Corpus(corpus, exclude=[exclude]).files] == ["a.txt"]
    prepare.main(flags(corpus="notes/", exclude=exclude, dry_run=True))
    assert len(Corpus("notes", exclude=["notes/private/diary [1].csv"]).files) == 1


def test_an_exclude_flag_that_matches_nothing_is_an_error_also_for_prepared_data(tmp_path, monkeypatch, data_dir):
    monkeypatch.chdir(write(tmp_path, {"notes/.hidden": "", "c.py": "exclude = 'drafts/'"}))
    write_jsonl(tmp_path / "notes/a.jsonl", make_documents(40))
    command = flags(corpus="notes", tokenizer=data_dir)
    prepare.main(["c.py", *command])
    prepare.main([*command, "--exclude=.hidden"])
    for main in (prepare.main, train.main, tokenizer.main):
        with pytest.raises(UserError, match="--exclude=notes/privte matches nothing in notes"):
            main([*command, "--exclude=notes/privte"])


def test_secrets_and_installed_packages_are_left_out_and_named(tmp_path, capsys):
    key = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'b3Bl' * 17}\n-----END OPENSSH PRIVATE KEY-----\n"
    left_out = {"secrets.env": "A=1", "deploy": key, "id_rsa": "k", "node_modules/a/b.js": "js", ".gitignore": "!*"}
    write(tmp_path, left_out | {"a.js": "mine", "secrets.py": "code", "old/b.js": "old", "old/c.md": "old"})
    assert names_in(tmp_path) == ["a.js", "old/b.js", "old/c.md", "secrets.py"]
    assert names_in(tmp_path, exclude=["old/*", "!*.md", "!secrets.env", "*.py"]) == ["a.js", "old/c.md", "secrets.env"]
    assert names_in(tmp_path / "**/*.js", tmp_path, exclude=["/old"]) == ["a.js"]
    assert names_in(tmp_path / "*/*/*.js", tmp_path, exclude=["!node_modules"]) == ["node_modules/a/b.js"]
    with pytest.raises(UserError, match="installed packages"):
        names_in(tmp_path / "*/*/*.js")
    assert texts_in(tmp_path / "secrets.env") + texts_in(tmp_path / "node_modules") == ["A=1", "js"]
    prepare.main(flags(corpus=tmp_path, data_dir=tmp_path / "data", exclude="old/", dry_run=True))
    listing = capsys.readouterr().out
    for row in (r"secrets .* secrets\.env", "secrets .* deploy", "packages .* node_modules", "--exclude .* old"):
        assert re.search(row, listing)


def test_one_message_names_every_unreadable_file_and_its_advice_works(tmp_path, data_dir, capsys):
    bad = {"a [1].txt": "café".encode("cp1252"), "sub/z's.md": "text".encode("utf-16"), "z.log.gz": b"cut"}
    folder = write(tmp_path / "notes", bad | {"big.txt": "x " * 4500, "sub/a [1].txt": "y " * 500})
    command = flags(corpus=folder, data_dir=tmp_path / "data", tokenizer=data_dir)
    command += flags(val_corpus=write_jsonl(tmp_path / "val.jsonl", ["held out"]))
    with pytest.raises(UserError) as error:
        prepare.main(command)
    prepare.main([*command, "--dry_run"])
    listing = capsys.readouterr().out
    assert all(f"{name}: " in message for name in bad for message in (str(error.value), listing))
    assert re.search(r"share\n.*big\.txt +9\.0 +89\.8%\n.*1\]\.txt +1\.0 +10\.0%", listing)
    prepare.main(command + shlex.split(str(error.value).rpartition(", add ")[2]))
    assert meta_of(tmp_path / "data")["report"]["files_read"] == 3


@pytest.mark.parametrize("name", ["a.parquet", "text.jsonl", "body.jsonl", "a.csv"])
def test_a_broken_data_file_is_an_error_beside_notes_too(tmp_path, name):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one"]}), tmp_path / "whole.parquet")
    content = {
        "a.parquet": (tmp_path / "whole.parquet").read_bytes()[:-20],
        "a.csv": 'text\n"never closed\n',
    }.get(name) or (json.dumps({name[:4]: "1", "email": "a@b.c"}) + "\n") * 50 + '{"text": "cut'
    write(tmp_path, {name: content, "notes.txt": "A note. " * 999, "package.json": '{"name": "a",\n"version": 1}'})
    with pytest.raises(UserError, match=f"(?s){name}: {'line 51' * name.endswith('jsonl')}.*add --exclude=/{name}$"):
        texts_in(tmp_path)


@pytest.mark.parametrize("space", [" ", "_", "-"])
def test_a_title_is_not_a_split(tmp_path, space):
    titles = ["The Girl on the Train.txt", "The Turing Test.txt", "Emma.txt"]
    corpus = SplitCorpus(Config(corpus=str(write(tmp_path, {name.replace(" ", space): "text" for name in titles}))))
    assert (len(corpus.train.files), corpus.val) == (3, None)


def test_html_is_read_without_addresses_and_images(tmp_path):
    page = '<p>See <a href="http://a.b/c">this <b>page</b></a>.<img alt="x" src="data:image/png;base64,AAAA"></p>'
    assert texts_in(write(tmp_path, {"a.html": f"{page}<pre>f[0](1)</pre>"}))[0].split() == [
        "See",
        "this",
        "page.",
        "f[0](1)",
    ]


def test_a_validation_conversation_with_a_system_prompt_added_is_not_trained_on(tmp_path):
    chats = [[CHAT[0] | {"content": f"Q{n}"}, CHAT[1] | {"content": text}] for n, text in enumerate(make_documents(30))]
    training = [[{"role": "system", "content": "Be brief."}, *chat] for chat in chats]
    for name, some in (("train", training), ("valid", chats[:10])):
        write(tmp_path, {f"chats/{name}.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in some)})
    meta = meta_of(prepared(tmp_path / "chats", tmp_path / "data", vocab_size=300))
    assert (meta["train"]["documents"], meta["report"]["dropped"]) == (20, {"copies_of_validation_documents": 10})


@pytest.mark.parametrize("layout", ["auto", "chat"])
@pytest.mark.parametrize("cell", [CHAT, {"messages": CHAT}])
@pytest.mark.parametrize(("column", "field"), [("text", "text"), ("chat", "text"), ("chat", "chat"), ("log", "log")])
def test_conversations_as_json_strings_are_recognised_in_any_column(tmp_path, column, field, cell, layout):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["id", column], [1, json.dumps(cell)]])
    assert [each.chat.messages for each in Corpus(str(tmp_path / "a.csv"), layout, field).documents()] == [CHAT]
