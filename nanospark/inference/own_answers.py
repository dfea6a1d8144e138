"""For `make chat`: write a chat model's own answers to everyday requests, as conversations. Give MODEL and FILE.

Trained on documents alone, a chat model starts to repeat itself instead of ending its turn. These are mixed in against
that. It prints how many there are.
"""

import json
from pathlib import Path

from nanospark.common.errors import run_script
from nanospark.common.storage import write_file
from nanospark.devices.device import choose_device, inference_dtype
from nanospark.inference.decoding import generate
from nanospark.model_files.models import load_model
from nanospark.token_files.chat_template import Template, for_chat

REQUESTS = (  # these get short answers, which are quick to generate
    "What is {}? Answer briefly.",
    "Tell me one fact about {}.",
    "Describe {} in a sentence or two.",
    "Do you like {}?",
    "Suggest a title for a book about {}.",
    "Is {} important?",
)
TOPICS = ("bread", "music", "money", "football", "electricity", "sleep", "paper", "friendship")
MAX_NEW_TOKENS = 100


def main(argv: list[str]) -> None:
    name, file = argv
    device = choose_device("auto")
    model, tokenizer = load_model(name, device, inference_dtype(device))
    tokenizer = for_chat(tokenizer)  # so that it stops at the end of a turn
    template = Template(tokenizer)
    questions = [{"role": "user", "content": request.format(topic)} for request in REQUESTS for topic in TOPICS]
    prompts = [template.prompt([question]) for question in questions]
    steps = list(generate(model, tokenizer, prompts, MAX_NEW_TOKENS, temperature=0))

    lines = []
    for row, question in enumerate(questions):
        ids = [step[row] for step in steps if step[row] is not None]
        answer = tokenizer.pipeline.decode(ids).strip()
        if answer and len(ids) < MAX_NEW_TOKENS:  # only an answer that ends can teach it to stop
            lines.append(json.dumps({"messages": [question, {"role": "assistant", "content": answer}]}) + "\n")
    write_file(Path(file), "".join(lines).encode())
    print(len(lines))


if __name__ == "__main__":
    run_script(main)
