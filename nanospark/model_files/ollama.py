"""What a GGUF of a chat model needs to run in Ollama: a Modelfile, and a template that Ollama follows exactly."""

import json
import re
from pathlib import Path

from nanospark.common.errors import say
from nanospark.common.storage import draft_of, publish_file
from nanospark.common.tokenizer_files import Tokenizer
from nanospark.text_readers.conversations import Message
from nanospark.token_files.chat_template import Template

MODELFILE_HEADER = "# Written by nanospark. Use it with: ollama create NAME -f THIS_FILE\n"
ASSISTANT = "<|im_start|>assistant\n"
# A last message from the assistant is a prefilled answer, which stays open.
GO_CHATML = (
    '{{ range $i, $_ := .Messages }}{{ if and (eq $i 0) (ne .Role "system") }}DEFAULT_SYSTEM{{ end }}'
    "<|im_start|>{{ .Role }}\n{{ .Content }}{{ if gt (len (slice $.Messages $i)) 1 }}<|im_end|>\n"
    '{{ else if ne .Role "assistant" }}<|im_end|>\n' + ASSISTANT + "{{ end }}{{ end }}"
)
# Ollama swaps a Jinja template for an inexact built-in one if it is within 100 edits of a template that it knows.
KEEP_JINJA = "{# " + "Ollama: run this template as it is. " * 8 + "#}\n"


def ollama_template(template: Template) -> str | None:
    """The template in Go, if it is ChatML with at most a default system message. Any other is left to Jinja."""

    def chatml(messages: list[Message]) -> str:
        return "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages) + ASSISTANT

    tokenizer, source = template.tokenizer, template.sources["default"]
    bos = "" if tokenizer.bos_id is None else tokenizer.pipeline.id_to_token(tokenizer.bos_id)  # Ollama adds it
    # Messages that quote the template's source trigger whatever it looks for in them, such as </think> or /no_think.
    system, user, answer = ({"role": role, "content": f" {source} "} for role in ("system", "user", "assistant"))
    default = template.render([user], prompt=True).removeprefix(bos).removesuffix(chatml([user]))
    if "tools" in source or "strftime_now" in source or re.search(r'\{\{|"""', default):
        return None
    for messages in ([user], [answer, user], [system, user, answer, user], [user, answer, system, user]):
        expected = ("" if messages[0] is system else default) + chatml(messages)
        if template.render(messages, prompt=True).removeprefix(bos) != expected:
            return None
    return GO_CHATML.replace("DEFAULT_SYSTEM", default)


def write_modelfile(gguf: Path, tokenizer: Tokenizer, go_template: str | None, needs_new_ollama: bool) -> None:
    """Write a Modelfile for Ollama beside the GGUF."""
    path, body = gguf.with_suffix(".Modelfile"), f'{MODELFILE_HEADER}FROM "./{gguf.name}"\n'
    body += f'TEMPLATE """{go_template}"""\n' if go_template else ""
    body += "REQUIRES 0.30.0\n" if needs_new_ollama or not go_template else ""
    body += "PARAMETER repeat_penalty 1\n"  # Ollama's default changes even greedy replies
    for token_id in tokenizer.stop_ids:
        body += f"PARAMETER stop {json.dumps(tokenizer.pipeline.id_to_token(token_id), ensure_ascii=False)}\n"
    draft_of(path).write_text(body, encoding="utf-8")
    publish_file(path)
    say(
        f"wrote {path}, for Ollama" + ("" if go_template else " 0.30 or later. Older ones can't run its chat template.")
    )
