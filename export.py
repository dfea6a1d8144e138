"""Export a model as GGUF, for llama.cpp and Ollama. A chat model also gets a Modelfile.

python export.py out/spark_v4 --gguf=spark_v4.gguf
python export.py out/spark_v4 --gguf=spark_v4-q8_0.gguf --dtype=q8_0
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from nanospark.common.errors import UserError, require_extra, run_script, say
from nanospark.common.model_folder import find_model, newest_model
from nanospark.common.settings import Settings, parse_arguments, setting
from nanospark.common.storage import draft_of, expand, not_ours, publish_file


@dataclass(frozen=True)
class ExportSettings(Settings):
    gguf: str = setting("", "the GGUF file to write")
    dtype: Literal["f32", "f16", "q8_0"] = setting("f16", "the data type of the weight matrices in the GGUF")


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

    from nanospark.model_files.gguf import (
        add_config,
        add_tensors,
        add_tokenizer,
        architecture_of,
        check_exportable,
        needs_new_ollama,
    )
    from nanospark.model_files.hf_config import read_model_config
    from nanospark.model_files.models import check_rows, open_model, stored_weights

    name = newest_model(models[0])
    folder = find_model(name, [])  # we check the config before any weights are downloaded
    config = read_model_config(folder)
    check_exportable(folder, config)
    folder, _, tokenizer = open_model(name)
    check_rows(tokenizer, config, name)
    n_tokens = min(tokenizer.vocab_size, config.vocab_size)  # llama.cpp needs exactly one embedding row per token
    prompt = go_template = None
    template_prefix = ""
    if tokenizer.chat_template:
        from nanospark.model_files.ollama import KEEP_JINJA, ollama_template, write_modelfile
        from nanospark.token_files.chat_template import QUESTION, Template, for_chat

        with suppress(UserError):  # a template that we can't run is exported as it is
            template = Template(tokenizer)
            tokenizer, prompt = for_chat(tokenizer), template.prompt([QUESTION])
            go_template = ollama_template(template)
        template_prefix = KEEP_JINJA if prompt and not go_template else ""
    # Tensors wait in a temporary file, so only one is in memory at a time.
    draft = draft_of(out)
    writer = gguf.GGUFWriter(draft, architecture_of(config), use_temp_file=True)
    writer.add_name(out.stem)
    add_tokenizer(writer, tokenizer, n_tokens, prompt, template_prefix)
    needs_new = needs_new_ollama(writer)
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
    if needs_new:
        say("warning: it needs Ollama 0.30 or later. Older ones split its text into other tokens, without an error.")
    if tokenizer.chat_template:
        write_modelfile(out, tokenizer, go_template, needs_new)


if __name__ == "__main__":
    run_script(main)
