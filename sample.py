"""Continue a prompt with a model folder, a hub id, a checkpoint or a run's out_dir.

python sample.py out/spark_v4 --prompt="Photosynthesis is" --max_new_tokens=100
python sample.py out/spark_v4 --prompt="One" --prompt="Two" --temperature=0
python sample.py out/spark_v4 --interactive
python sample.py out/chat --chat                                           a conversation in the terminal
python sample.py out/bert_small --prompt="Plants need [MASK] to grow."     a denoising model fills the masks
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from nanospark.common.errors import UserError, run_script, say
from nanospark.common.settings import Settings, parse_arguments, repeatable, setting


@dataclass(frozen=True)
class SampleSettings(Settings):
    prompt: tuple[str, ...] = repeatable("the text to continue; repeat the flag for several at once")
    chat: bool = setting(False, "answer the prompt using the model's chat template; without a prompt, start a chat")
    system: str = setting("", "the system message for --chat")
    interactive: bool = setting(False, "read one prompt per line from the keyboard, until Ctrl-D")
    max_new_tokens: int = setting(200, "stop after this many tokens, if no EOS comes first", 0)
    temperature: float = setting(0.8, "sampling temperature; 0 is greedy decoding", 0)
    top_k: int = setting(0, "sample from the k likeliest tokens; 0 allows all", 0)
    top_p: float = setting(1.0, "sample from the likeliest tokens that together reach this probability", 0, 1)
    seed: int = setting(0, "random seed", 0, 2**32 - 1)
    device: Literal["auto", "cuda", "mps", "cpu"] = setting("auto", "the device to run on")
    cuda_graphs: bool | None = setting(None, "replay each decoding step as a CUDA graph; by default on an NVIDIA GPU")


def main(argv: list[str]) -> None:
    models, cfg = parse_arguments(SampleSettings, argv, __doc__)
    if len(models) != 1:
        raise UserError('name one model, and quote the prompt: python sample.py MODEL --prompt="Some text".')
    if cfg.system and not cfg.chat:
        raise UserError("--system works only in a chat. Add --chat.")
    # Imported late, so that --help and a mistyped key don't wait for torch.
    from generate import load, print_samples
    from nanospark.devices.device import choose_device, inference_dtype

    device = choose_device(cfg.device)
    sampling = {key: getattr(cfg, key) for key in ("max_new_tokens", "temperature", "top_k", "top_p", "cuda_graphs")}
    if cfg.chat:
        from nanospark.inference.talk import Chat, print_answer
        from nanospark.model_files.models import load_model

        chat = Chat(*load_model(models[0], device, inference_dtype(device)), cfg.system, cfg.seed)
        for prompt in cfg.prompt:
            print_answer(chat, prompt, **sampling)
        if cfg.interactive or not cfg.prompt:
            for_each_typed_line(lambda line: print_answer(chat, line, **sampling) if line.strip() else None)
        return
    show = partial(print_samples, *load(models[0], device, inference_dtype(device)))
    seeds = itertools.count(cfg.seed)
    if cfg.prompt or not cfg.interactive:
        show(list(cfg.prompt or [""]), seed=cfg.seed, **sampling)
    if cfg.interactive:  # the same prompt again gets another answer
        for_each_typed_line(lambda line: show([line], seed=next(seeds), **sampling))


def for_each_typed_line(answer: Callable[[str], object]) -> None:
    """Until Ctrl-D."""
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(errors="replace")
        if not line:
            return
        try:
            answer(line.rstrip("\r\n"))
        except UserError as error:
            say(f"error: {error}")


if __name__ == "__main__":
    run_script(main)
