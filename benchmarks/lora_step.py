"""Compare a LoRA step with transformers and peft, at the same rank, targets, precision and batch. The runs alternate.

    python -m benchmarks.lora_step configs/smollm2_tr_lora.py --init_from=out/smollm2_tr_base
    python -m benchmarks.lora_step configs/llama3_tr_lora.py --random_base --entrants nanospark

Other flags are passed to every trainer. peft can't train new tokens' rows together with LoRA, so it does a little less.
--random_base writes a random model of the config's shape and uses it as init_from. For 8B, that takes 16 GB of disk.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from bench import write_synthetic_data
from benchmarks.common import Timing, median_and_range, print_table, timed_run
from config import Config, load_config
from nanospark.model_files.models import save_model
from nanospark.objectives.causal import Objective, random_weights
from tokenizer import load_tokenizer, model_tokenizer

PEER = ["-m", "benchmarks.peer_trainer"]
ENTRANTS = {
    "peft, eager": (PEER, "--compile=False"),
    "peft, compiled": (PEER, "--compile=True"),
    "nanospark": (["train.py"], "--compile=True"),
}


def write_random_base(cfg: Config, scratch: Path) -> Path:
    write_synthetic_data(scratch / "data", cfg.vocab_size, 2**20, cfg.seq_len + 1)
    # As in a dry run, the model is built from the config's own keys, and new_tokens of its vocabulary count as new.
    objective = Objective(replace(cfg, init_from="", lora_rank=0, dry_run=True), cfg.vocab_size)
    (scratch / "base").mkdir()
    weights = ((name, weight.bfloat16()) for name, weight in random_weights(objective.meta_model, cfg))
    save_model(objective.model_config, weights, load_tokenizer(scratch / "data"), scratch / "base")
    return scratch / "base"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("config")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--intervals", type=int, default=4, help="timed steps in a round")
    parser.add_argument("--random_base", action="store_true")
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    args, flags = parser.parse_known_args()
    cfg = load_config([args.config, *flags])
    timings: dict[str, list[Timing]] = {name: [] for name in args.entrants}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.random_base:
            flags.append(f"--init_from={write_random_base(cfg, scratch)}")
        else:
            tokenizer = model_tokenizer(cfg.init_from)
            write_synthetic_data(scratch / "data", tokenizer, 2**20, cfg.seq_len + 1)
        for _ in range(args.rounds):
            for name, rounds in timings.items():
                script, compiled = ENTRANTS[name]
                command = [*script, args.config, compiled, *flags]
                # We stop before final/ is written, because a merged 8B model would take another 33 GB of disk.
                rounds.append(timed_run(command, scratch, args.intervals, 1, stop_early=script is not PEER))
    speeds = {name: [timing.tokens_per_s for timing in rounds] for name, rounds in timings.items()}
    base = statistics.median(speeds[args.entrants[0]])
    peaks = {name: max(timing.peak_memory_mb for timing in rounds) for name, rounds in timings.items()}
    print_table(
        ["Run", "Tokens/s", "Ratio", "Peak MB"],
        (
            [name, median_and_range(v), f"{statistics.median(v) / base:.2f}", f"{peaks[name]:,.0f}"]
            for name, v in speeds.items()
        ),
    )


if __name__ == "__main__":
    main()
