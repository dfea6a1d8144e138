"""Compare one epoch of configs/chat.py with TRL's SFTTrainer, on the same conversations. Needs `pip install trl`.

    python -m benchmarks.chat_tuning HuggingFaceTB/SmolLM2-135M train.jsonl val.jsonl --conversations=100

We use only conversations that fit in the context, because the two trainers truncate longer ones differently.
score.py computes every validation loss. Other flags are passed to every trainer.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common import print_table, python, rows_of
from config import load_config
from nanospark.text_readers.conversations import Conversation
from nanospark.token_files.chat_template import Template, for_chat
from tokenizer import model_tokenizer

PEER = ["-m", "benchmarks.peer_trl", "configs/chat.py"]
ENTRANTS = {
    "TRL, unpacked": [*PEER, "--compile=False", "--pack=False"],
    "TRL, packed": [*PEER, "--compile=False"],
    "TRL, unpacked, compiled": [*PEER, "--pack=False"],
    "nanospark": ["train.py", "configs/chat.py"],
}


def copy_fitting(source: Path, copy: Path, template: Template, seq_len: int, limit: int | None) -> tuple[int, int, int]:
    """Copy the conversations that fit in seq_len. Returns how many there are, their tokens, and their scored tokens."""
    chats = [json.loads(line)["messages"] for line in source.read_bytes().splitlines()]
    masks = [template.encode(Conversation(chat, str(source)))[-1][1] for chat in chats]
    kept = [(chat, mask) for chat, mask in zip(chats, masks, strict=True) if len(mask) <= seq_len][:limit]
    copy.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat, _ in kept))
    return len(kept), sum(len(mask) for _, mask in kept), sum(int(mask.sum()) for _, mask in kept)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument(
        "--conversations", type=int, help="train on at most this many, and validate on a quarter as many"
    )
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    args, flags = parser.parse_known_args()
    cfg, template = load_config(["configs/chat.py", *flags]), Template(for_chat(model_tokenizer(args.model)))
    table = []
    with tempfile.TemporaryDirectory() as folder:
        train, val = Path(folder, "train.jsonl"), Path(folder, "val.jsonl")
        n_chats, n_tokens, n_scored = copy_fitting(args.train, train, template, cfg.seq_len, args.conversations)
        copy_fitting(args.val, val, template, cfg.seq_len, args.conversations and args.conversations // 4)
        print(f"{n_chats:,} conversations, with {n_scored:,} of {n_tokens:,} tokens scored")
        flags += [f"--init_from={args.model}", f"--corpus={train}", f"--val_corpus={val}", f"--data_dir={folder}/data"]
        for number, name in enumerate(args.entrants):
            run = Path(folder, f"run_{number}")
            # Without packing, a step gets as many conversations as the packed rows hold.
            n_rows = cfg.batch_size * (cfg.seq_len * n_chats / n_tokens if "unpacked" in name else 1)
            step_flags = ["--epochs=1", "--log_every=1", "--eval_every=0", f"--batch_size={round(n_rows)}"]
            python(*ENTRANTS[name], *flags, *step_flags, f"--out_dir={run}")
            first, *_, last = rows_of(run, "seconds")
            seconds = (last["seconds"] - first["seconds"]) * last["step"] / (last["step"] - 1)
            loss = json.loads(python("score.py", run / "final", f"--corpus={val}").splitlines()[-1])["loss"]
            speeds = [f"{n_scored / each:,.0f}" for each in (seconds, last["seconds"])]
            table.append([name, *speeds, f"{last['peak_memory_mb']:,.0f}", f"{loss:.3f}"])
    print_table(["Run", "Scored tokens/s", "Including the first step", "Peak MB", "Validation loss"], table)


if __name__ == "__main__":
    main()
