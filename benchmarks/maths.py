"""Count a chat model's correct answers to maths questions in Alpaca's format, with answers that end in `#### N`.

python -m benchmarks.maths out/chat unseen.jsonl
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks.common import print_table
from chat.talk import Chat
from pretrained.models import load_model
from runtime.device import choose_device, inference_dtype


def final_number(answer: str) -> float | None:
    r"""
    >>> final_number("So 1,200.\n#### 1,200"), final_number("#### 3\nOr maybe 4.")
    (1200.0, None)
    """
    found = re.search(r"#### (-?\d[\d,]*(?:\.\d+)?)\s*\Z", answer)
    return float(found[1].replace(",", "")) if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("questions", type=Path)
    parser.add_argument("--max_new_tokens", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0)
    args, device = parser.parse_args(), choose_device("auto")
    chat = Chat(*load_model(args.model, device, inference_dtype(device)))
    records = list(map(json.loads, args.questions.read_bytes().splitlines()))
    n_stopped = n_formatted = n_right = 0
    for record in records:
        chat.turns.clear()
        pieces = list(chat.answer(record["instruction"], args.max_new_tokens, args.temperature))  # one per token
        print(json.dumps({"question": record["instruction"], "answer": "".join(pieces)}), flush=True)
        if len(pieces) < args.max_new_tokens:
            n_stopped += 1
            if (number := final_number("".join(pieces))) is not None:
                n_formatted += 1
                n_right += number == final_number(record["output"])
    header = ["Questions", "Stopped in time", "Also ended in #### N", "Also correct"]
    print_table(header, [[len(records), n_stopped, n_formatted, n_right]])


if __name__ == "__main__":
    main()
