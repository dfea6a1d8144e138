"""Export a model as GGUF, for llama.cpp and Ollama. A chat model also gets a Modelfile.

python export.py out/spark_v4 --gguf=spark_v4.gguf
python export.py out/spark_v4 --gguf=spark_v4-q8_0.gguf --dtype=q8_0
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nanospark.common.errors import UserError, require_extra, run_script, say
from nanospark.common.model_folder import find_model, newest_model
from nanospark.common.ownership import not_ours, publish_file
from nanospark.common.settings import Settings, parse_arguments, setting
from nanospark.common.storage import draft_of, expand
from nanospark.text_readers.conversations import Message
from nanospark.token_files.chat_template import QUESTION, Template, for_chat
from tokenizer import Tokenizer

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


@dataclass(frozen=True)
class ExportSettings(Settings):
    gguf: str = setting("", "the GGUF file to write")
    dtype: Literal["f32", "f16", "q8_0"] = setting("f16", "the data type of the weight matrices in the GGUF")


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


def write_modelfile(gguf: Path, tokenizer: Tokenizer, go_template: str | None) -> None:
    """Write a Modelfile for Ollama beside the GGUF."""
    path, body = gguf.with_suffix(".Modelfile"), f'{MODELFILE_HEADER}FROM "./{gguf.name}"\n'
    body += f'TEMPLATE """{go_template}"""\n' if go_template else "REQUIRES 0.30.0\n"
    for token_id in tokenizer.stop_ids:
        body += f"PARAMETER stop {json.dumps(tokenizer.pipeline.id_to_token(token_id), ensure_ascii=False)}\n"
    draft_of(path).write_text(body, encoding="utf-8")
    publish_file(path)
    say(
        f"wrote {path}, for Ollama" + ("" if go_template else " 0.30 or later. Older ones can't run its chat template.")
    )


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ExportSettings, argv, __doc__)
    if len(models) != 1 or not cfg.gguf:
        raise UserError("name one model and a file: python export.py MODEL --gguf=FILE.gguf.")
    out = expand(cfg.gguf)
    if cfg.gguf.endswith("/") or out.is_dir():
        raise UserError(f"--gguf names a file, not a folder. Try {out / 'model.gguf'}.")
    if out.exists():
        with out.open("rb") as file:
            if file.read(4) != b"GGUF":  # a GGUF is set aside later, but this is probably a mistyped name
                raise not_ours(out, "gguf")
    require_extra("gguf", "gguf")
    import gguf  # imported late, so that --help doesn't wait for torch

    from nanospark.model_files.gguf import add_config, add_tensors, add_tokenizer, architecture_of, check_exportable
    from nanospark.model_files.hf_config import read_model_config
    from nanospark.model_files.models import check_rows, open_model, stored_weights

    config = read_model_config(
        folder := find_model(name := newest_model(models[0]), [])
    )  # before any weights are downloaded
    check_exportable(folder, config)
    folder, _, tokenizer = open_model(name)
    check_rows(tokenizer, config, name)
    n_tokens = min(tokenizer.vocab_size, config.vocab_size)  # llama.cpp needs exactly one embedding row per token
    prompt = go_template = None
    with suppress(UserError):  # a template that is missing, or that we can't run, is exported as it is
        template = Template(tokenizer)
        tokenizer, prompt = for_chat(tokenizer), template.prompt([QUESTION])
        go_template = ollama_template(template)
    # Tensors wait in a temporary file, so only one is in memory at a time.
    writer = gguf.GGUFWriter(draft := draft_of(out), architecture_of(config), use_temp_file=True)
    writer.add_name(out.stem)
    add_tokenizer(writer, tokenizer, n_tokens, prompt, KEEP_JINJA if prompt and not go_template else "")
    add_config(writer, config, n_tokens)
    add_tensors(writer, stored_weights(folder, config), config, n_tokens, cfg.dtype)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        publish_file(out)
    finally:
        draft.unlink(missing_ok=True)
    say(f"wrote {out}: {out.stat().st_size / 1e6:,.1f} MB in {cfg.dtype}")
    if tokenizer.chat_template:
        write_modelfile(out, tokenizer, go_template)


if __name__ == "__main__":
    run_script(main)
