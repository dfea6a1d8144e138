"""Compare the speed of greedy generation at batch size 1 with transformers' `generate`. The two alternate.

python -m benchmarks.generation out/spark_v4
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import median_and_range, print_table
from generate import generate
from nanospark.common.model_folder import find_model
from nanospark.devices.device import choose_device, inference_dtype
from nanospark.model_files.models import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    device = choose_device("auto")
    model, tokenizer = load_model(args.model, device, inference_dtype(device))
    peer = AutoModelForCausalLM.from_pretrained(find_model(args.model, []), dtype=inference_dtype(device)).to(device)
    prompt = tokenizer.encode_prompt("The cell is")

    def ours() -> list[int | None]:
        return [ids[0] for ids in generate(model, tokenizer, [prompt], args.tokens, temperature=0)]

    def theirs() -> list[int | None]:
        ids = torch.tensor([prompt], device=device)
        done = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=args.tokens, do_sample=False)
        return [token for token in done[0, len(prompt) :].tolist() if token != tokenizer.eos_id]

    print(f"the same tokens: {ours() == theirs()}")  # this also warms both up
    entrants = {"transformers": theirs, "nanospark": ours}
    speeds: dict[str, list[float]] = {name: [] for name in entrants}
    for _ in range(args.rounds):
        for name, entrant in entrants.items():
            started = time.perf_counter()
            speeds[name].append(len(entrant()) / (time.perf_counter() - started))
    base = statistics.median(speeds["transformers"])
    rows = (
        [name, median_and_range(values), f"{statistics.median(values) / base:.2f}"] for name, values in speeds.items()
    )
    print_table(["Run", "Tokens/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
