"""A Modelfile for Ollama beside a GGUF. Its template is Go's, so ours is rendered on marks and put together again."""

import json
import re
import zlib
from contextlib import suppress
from pathlib import Path

from chat.template import Template
from common.errors import UserError, say
from common.storage import write_file
from tokenizer import Tokenizer

SYSTEM, QUESTION, ANSWER = "\ufdd2", "\ufdd3", "\ufdd4"
HEADING = "# Written by nanospark, with a checksum of {:08x}. Use it with: ollama create NAME -f THIS_FILE\n"


def between_marks(template: Template, *marks: str) -> list[str]:
    """The template's own text around messages that are just these marks, as Go text."""
    roles = {SYSTEM: "system", QUESTION: "user", ANSWER: "assistant"}
    text = template.render([{"role": roles[mark], "content": mark} for mark in marks], for_answer=True)
    if (bos_id := template.tokenizer.bos_id) is not None:  # which Ollama adds by itself
        text = text.removeprefix(template.tokenizer.pipeline.id_to_token(bos_id))
    if re.findall(f"[{''.join(roles)}]", text) != list(marks) or re.search(r'\{\{|"""|\{$', text, re.MULTILINE):
        raise UserError("it has no plain form in Go")
    return re.split(f"[{''.join(roles)}]", text)


def go_template(template: Template) -> str:
    opening, before_answer, after_answer, lead_in = between_marks(template, QUESTION, ANSWER, QUESTION)
    try:
        before_system, after_system, _ = between_marks(template, SYSTEM, QUESTION)
        opening = (
            "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening + "{{ end }}"
        )
    except UserError:  # a template that has no place for one
        pass
    answers = '{{ else if eq .Role "assistant" }}' + before_answer + "{{ .Content }}" + after_answer
    return (
        opening
        + '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + answers
        + "{{ end }}{{ end }}"
        + lead_in
    )


def write_modelfile(gguf: Path, tokenizer: Tokenizer) -> None:
    """One that someone else wrote or changed stays."""
    path, stop_ids, lines = gguf.with_suffix(".Modelfile"), tokenizer.stop_ids, [f'FROM "./{gguf.name}"']
    try:
        template = Template(tokenizer)
        stop_ids = [*stop_ids, tokenizer.vocab[template.end_of_turn]]
        lines.append(f'TEMPLATE """{go_template(template)}"""')
    except UserError as error:
        say(f"warning: {path} leaves the template to Ollama: {error}")
    stops = map(tokenizer.pipeline.id_to_token, dict.fromkeys(stop_ids))
    body = "\n".join(
        [*lines, *(f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops), ""]
    ).encode()
    with suppress(FileNotFoundError):
        heading, _, old_body = path.read_bytes().partition(b"\n")
        if heading + b"\n" != HEADING.format(zlib.crc32(old_body)).encode():
            return say(f"warning: {path} is not as nanospark wrote it, and stays as it is")
    write_file(path, HEADING.format(zlib.crc32(body)).encode() + body)
    say(f"wrote {path}, for Ollama")
