"""Write a model as GGUF, for llama.cpp and the programs that are built on it.

python export.py out/spark_v4 --gguf=spark_v4.gguf
python export.py out/spark_v4 --gguf=spark_v4-q8_0.gguf --dtype=q8_0
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.errors import UserError, require_extra, run_script, say
from common.model_folder import find_model
from common.ownership import not_ours
from common.settings import Settings, parse_arguments, setting
from common.storage import draft_of, expand, sync


@dataclass
class ExportSettings(Settings):
    gguf: str = setting("", "the file to write")
    dtype: Literal["f32", "f16", "q8_0"] = setting("f16", "how the matrices are stored")


def check_replaceable(out: Path) -> None:
    """An earlier export to this very name begins with these three keys, in an order that no converter uses."""
    if out.exists():
        keys = [
            b"general.architecture",
            b"general.name",
            os.fsencode(out.stem) + b"\x14\0\0\0\0\0\0\0tokenizer.ggml.model",
        ]
        with out.open("rb") as file:
            if not re.match(
                b"GGUF" + b"".join(b".{1,40}" + re.escape(key) for key in keys), file.read(1024), re.DOTALL
            ):
                raise not_ours(out, "gguf")


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(ExportSettings, argv, __doc__)
    if len(models) != 1 or not cfg.gguf:
        raise UserError("name one model and a file: python export.py MODEL --gguf=FILE.gguf.")
    out = expand(cfg.gguf)
    if cfg.gguf.endswith("/"):
        raise UserError(f"--gguf names a file, not a folder. Try {out / 'model.gguf'}.")
    if out.exists() and (out.is_dir() or out.suffix != ".gguf"):
        raise UserError(f"{out} exists, and only a .gguf file is overwritten. Choose another name.")
    check_replaceable(out)
    require_extra("gguf", "gguf")
    import gguf

    from chat.modelfile import write_modelfile
    from pretrained.gguf import add_shape, add_tensors, add_tokenizer, architecture_of, check_expressible, check_stock
    from pretrained.hf_config import read_model_config
    from pretrained.models import check_rows, open_model, stored_weights

    shape = read_model_config(find_model(models[0], []))
    check_expressible(shape)
    check_stock(find_model(models[0], []), shape)
    folder, _, tokenizer = open_model(models[0])
    check_rows(tokenizer, shape, models[0])
    n_tokens = min(tokenizer.vocab_size, shape.vocab_size)  # llama.cpp wants a row for each token, and no more
    # Tensors wait in a temporary file, so only one is in memory at a time.
    writer = gguf.GGUFWriter(draft := draft_of(out), architecture_of(shape), use_temp_file=True)
    writer.add_name(out.stem)
    add_tokenizer(writer, tokenizer, n_tokens)
    add_shape(writer, shape, n_tokens)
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
