"""Print the bits per byte of a nanochat checkpoint on all of its validation text. nanochat_race.py runs this.

As in our own validation, documents are joined by a separator and scored in consecutive windows, and the separators'
loss counts. Each window also starts with a BOS, because every row that nanochat trains on does.
"""

import argparse
import math

import torch


@torch.no_grad()
def main(model_tag: str) -> None:
    from nanochat.checkpoint_manager import load_model
    from nanochat.dataset import parquets_iter_batched

    model, tokenizer, _ = load_model("base", torch.device("cpu"), "eval", model_tag)
    texts, bos = [text for batch in parquets_iter_batched("val") for text in batch], tokenizer.get_bos_token_id()
    stream, nats = torch.tensor([token for ids in tokenizer.encode(texts, append=bos) for token in ids]), 0.0
    for targets in stream.split(model.config.sequence_len):
        inputs = torch.cat([torch.tensor([bos]), targets[:-1]])
        nats += model(inputs[None], targets[None], loss_reduction="sum").item()
    print(nats / math.log(2) / sum(len(text.encode()) for text in texts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_tag")
    main(parser.parse_args().model_tag)
