"""Export a model as GGUF, for llama.cpp and Ollama. A chat model also gets a Modelfile.

python export.py out/spark_v4 --gguf=spark_v4.gguf
python export.py out/spark_v4 --gguf=spark_v4-q8_0.gguf --dtype=q8_0
"""

import json
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from chat.template import Template
from common.errors import UserError, require_extra, run_script, say
from common.model_folder import find_model
from common.ownership import not_ours
from common.settings import Settings, parse_arguments, setting
from common.storage import draft_of, expand, sync, write_file
from tokenizer import Tokenizer

MODELFILE_HEADER = "# Written by nanospark, with a checksum of {:08x}. Use it with: ollama create NAME -f THIS_FILE\n"
SYSTEM, QUESTION, ANSWER = "\ufdd2", "\ufdd3", "\ufdd4"  # placeholder messages


@dataclass
class ExportSettings(Settings):
    gguf: str = setting("", "the GGUF file to write")
    dtype: Literal["f32", "f16", "q8_0"] = setting("f16", "the data type of the weight matrices in the GGUF")


def check_replaceable(out: Path) -> None:
    """Only our own export to the same name is replaced. It starts with three keys in an order no converter uses."""
    if out.exists():
        with out.open("rb") as file:
            start = file.read(1024)
        keys = rb"GGUF.{1,40}general\.architecture.{1,40}general\.name.{1,40}%s\x14\0{7}tokenizer\.ggml\.model"
        if not re.match(keys % re.escape(os.fsencode(out.stem)), start, re.DOTALL):
            raise not_ours(out, "gguf")


def text_around(template: Template, *placeholders: str) -> list[str]:
    """The text that the template puts before, between and after these messages."""
    roles = {SYSTEM: "system", QUESTION: "user", ANSWER: "assistant"}
    text = template.render([{"role": roles[each], "content": each} for each in placeholders], True)
    if (bos_id := template.tokenizer.bos_id) is not None:  # Ollama adds the BOS itself
        text = text.removeprefix(template.tokenizer.pipeline.id_to_token(bos_id))
    parts = re.split(f"([{''.join(roles)}])", text)
    if parts[1::2] != list(placeholders) or re.search(r'\{\{|"""|\{$', text, re.MULTILINE):
        raise UserError("it can't be translated into a Go template")
    return parts[::2]


def go_template(template: Template) -> str:
    """Ollama's templates are written in Go, so render ours on placeholders and rebuild it from the pieces."""
    start, before_answer, after_answer, end = text_around(template, QUESTION, ANSWER, QUESTION)
    with suppress(UserError):  # some templates take no system message
        before, after, _ = text_around(template, SYSTEM, QUESTION)
        start = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + start + "{{ end }}"
    question = '{{ if eq .Role "user" }}{{ .Content }}'
    answer = '{{ else if eq .Role "assistant" }}' + before_answer + "{{ .Content }}" + after_answer + "{{ end }}"
    return start + "{{ range .Messages }}" + question + answer + "{{ end }}" + end


def write_modelfile(gguf: Path, tokenizer: Tokenizer) -> None:
    """Write a Modelfile for Ollama beside the GGUF. Its checksum shows whether the user has edited it since."""
    path, stop_ids, body = gguf.with_suffix(".Modelfile"), tokenizer.stop_ids, f'FROM "./{gguf.name}"\n'
    if path.exists():
        header, _, old_body = path.read_bytes().partition(b"\n")
        if header + b"\n" != MODELFILE_HEADER.format(zlib.crc32(old_body)).encode():
            return say(f"warning: {path} was written or edited by someone else, so it is not replaced")
    try:
        stop_ids = (template := Template(tokenizer)).stop_ids
        body += f'TEMPLATE """{go_template(template)}"""\n'
    except UserError as error:
        say(f"warning: {path} leaves the template to Ollama: {error}")
    for token_id in stop_ids:
        body += f"PARAMETER stop {json.dumps(tokenizer.pipeline.id_to_token(token_id), ensure_ascii=False)}\n"
    write_file(path, (MODELFILE_HEADER.format(zlib.crc32(body.encode())) + body).encode())
    say(f"wrote {path}, for Ollama")


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ExportSettings, argv, __doc__)
    if len(models) != 1 or not cfg.gguf:
        raise UserError("name one model and a file: python export.py MODEL --gguf=FILE.gguf.")
    out = expand(cfg.gguf)
    if cfg.gguf.endswith("/") or out.is_dir():
        raise UserError(f"--gguf names a file, not a folder. Try {out / 'model.gguf'}.")
    check_replaceable(out)
    require_extra("gguf", "gguf")
    import gguf  # imported late, so that --help doesn't wait for torch

    from pretrained.gguf import add_config, add_tensors, add_tokenizer, architecture_of, check_exportable
    from pretrained.hf_config import read_model_config
    from pretrained.models import check_rows, open_model, stored_weights

    shape = read_model_config(folder := find_model(models[0], []))  # before any weights are downloaded
    check_exportable(folder, shape)
    folder, _, tokenizer = open_model(models[0])
    check_rows(tokenizer, shape, models[0])
    n_tokens = min(tokenizer.vocab_size, shape.vocab_size)  # llama.cpp needs exactly one embedding row per token
    # Tensors wait in a temporary file, so only one is in memory at a time.
    writer = gguf.GGUFWriter(draft := draft_of(out), architecture_of(shape), use_temp_file=True)
    writer.add_name(out.stem)
    add_tokenizer(writer, tokenizer, n_tokens)
    add_config(writer, shape, n_tokens)
    add_tensors(writer, stored_weights(folder, shape), shape, n_tokens, cfg.dtype)
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        sync(draft)
        check_replaceable(out)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    say(f"wrote {out}: {out.stat().st_size / 1e6:,.1f} MB in {cfg.dtype}")
    if tokenizer.chat_template:
        write_modelfile(out, tokenizer)


if __name__ == "__main__":
    run_script(main)
