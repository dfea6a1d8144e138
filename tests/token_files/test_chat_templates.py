"""An answer is trained, whole, after exactly the prompt that transformers gives it at inference."""

import json
import random
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest
from bases import qwen_tokenizer, save_base
from chats import MANNERS, chat_tokenizer, conversations

import export
from nanospark.common.errors import UserError
from nanospark.common.foreign_tokenizers import read_token_settings
from nanospark.common.hub import local_or_hub_folder
from nanospark.common.tokenizer_files import load_tokenizer
from nanospark.text_readers.conversations import ChatRecord, read_conversation
from nanospark.token_files.chat_template import CHATML, Template

# Each is written in the manner of a real template, and has its one difficult property.
TURNS = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}BODY{{ '<|im_end|>\\n' }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}OPENING{% endif %}"
NO_THINK = "{{ '<think>\\n\\n</think>\\n' if '/no_think' in messages[0].content else '' }}"
TEMPLATES = {
    "chatml": CHATML,
    "default_system": "{{ '' if messages[0].role == 'system' else '<|im_start|>system\\nBe kind.<|im_end|>\\n' }}"
    + CHATML,
    "strips_thoughts": TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}")
    + PROMPT.replace("OPENING", "{{ '<think>\\n' }}"),
    "no_think": TURNS.replace("BODY", "{% if m.role == 'assistant' %}" + NO_THINK + "{% endif %}{{ m.content }}")
    + PROMPT.replace("OPENING", NO_THINK),
    "tools": "{{ tools | tojson if tools else '' }}"
    + TURNS.replace(
        "BODY",
        "{{ '(' + m.thinking + ')' if m.thinking else '' }}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}",
    )
    + PROMPT.replace("OPENING", ""),
}
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"]
QUESTION, ANSWER = {"role": "user", "content": "What is 1 plus 1?"}, {"role": "assistant", "content": "2"}


def tokenizer_with(name):
    if name in MANNERS:
        return chat_tokenizer(name)
    tokenizer = qwen_tokenizer()
    files = ["tokenizer_config.json", "chat_template.jinja"]
    source = TEMPLATES.get(name) or read_token_settings(local_or_hub_folder(name, "tokenizer", files)).chat_template
    assert source, f"{name} came without its chat template"
    tokenizer.chat_template = source
    return tokenizer


def both(tmp_path, name):
    """transformers' tokenizer, and our template."""
    (theirs := tokenizer_with(name)).save_pretrained(tmp_path)
    return theirs, Template(load_tokenizer(tmp_path))


def encode(template, **record):
    return template.encode(read_conversation(ChatRecord(record), "here"))


def prompts_and_answers(sequences):
    for ids, mask in sequences:
        for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:end].tolist()


def prompt_of(theirs, messages, **variables):
    return theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **variables)["input_ids"]


@pytest.mark.parametrize("name", [*MANNERS, *TEMPLATES, *REAL])
def test_each_answer_is_trained_whole_after_its_inference_prompt(tmp_path, name):
    (theirs, template), chance = both(tmp_path, name), random.Random(0)
    for messages in conversations(40, odd=True):
        if messages[0]["role"] == "system":
            messages[0]["content"] += chance.choice(["", " /think", " /no_think"])
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant"]
        trained = [i for i in trained if i == trained[-1] or chance.random() < 0.8]
        sequences = encode(template, messages=messages, loss_mask=[i in trained for i in range(len(messages))])
        found = list(prompts_and_answers(sequences))
        assert [prompt for prompt, _ in found] == [prompt_of(theirs, messages[:i]) for i in trained]
        for index, (prompt, answer) in zip(trained, found, strict=True):
            opening = "<think>\n" if theirs.decode(prompt).endswith("<think>\n") else ""
            text = (opening + theirs.decode(answer[:-1])).removeprefix("<think>\n\n</think>\n\n")
            assert text.split() == messages[index]["content"].split()  # a template may trim
            assert answer[-1] == theirs.convert_tokens_to_ids(template.end_of_turn)
        whole = theirs.apply_chat_template(messages, return_dict=True)["input_ids"]
        if all(whole[: len(prompt + answer)] == prompt + answer for prompt, answer in found):
            assert [ids.tolist() for ids, _ in sequences] == [whole]


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chatml", "<think>\nadd\n</think>\n\n2"),
        ("qwen3", "<think>\nadd\n</think>\n\n2"),
        ("strips_thoughts", "add\n</think>\n\n2"),
        ("tools", "(add)2"),
    ],
)
def test_a_thought_is_trained_as_the_template_writes_it(tmp_path, name, expected, field):
    theirs, template = both(tmp_path, name)
    found = prompts_and_answers(encode(template, messages=[QUESTION, ANSWER | {field: "add"}] * 2))
    assert [theirs.decode(answer[:-1]) for _, answer in found] == [expected] * 2


def test_tool_calls_are_trained_and_their_results_are_not(tmp_path):
    theirs, template = both(tmp_path, "tools")
    tools, call = [{"name": "add"}], {"name": "add", "arguments": {"a": 1}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    messages = [QUESTION, calling, {"role": "tool", "content": "RESULT"}, ANSWER]
    as_openai = calling | {"content": None, "tool_calls": [{"function": call | {"arguments": '{"a": 1}'}}]}
    as_sharegpt = [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "RESULT"}]
    for turns in (messages[1:3], [as_openai, messages[2]], as_sharegpt):
        found = list(
            prompts_and_answers(encode(template, messages=[QUESTION, *turns, ANSWER], tools=json.dumps(tools)))
        )
        assert [prompt for prompt, _ in found] == [prompt_of(theirs, messages[:i], tools=tools) for i in (1, 3)]
        assert [theirs.decode(answer[:-1]) for _, answer in found] == [json.dumps(call), "2"]
    chatml = both(tmp_path, "chatml")[1]
    with pytest.raises(UserError, match=r"here: .* ignores tools"):
        encode(chatml, messages=[QUESTION, ANSWER], tools=tools)
    with pytest.raises(UserError, match="ignores tool_calls"):
        encode(chatml, messages=messages)


def test_a_template_that_rewrites_an_answer_is_refused(tmp_path):
    source = TURNS.replace("BODY", "{{ m.content | upper }}") + PROMPT.replace("OPENING", "")
    (theirs := qwen_tokenizer()).chat_template = source
    theirs.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="drops or rewrites an answer"):
        encode(Template(load_tokenizer(tmp_path)), prompt="Q", completion="lower case")


def exported(tmp_path, tokenizer):
    export.main([str(save_base(tmp_path / "model", lambda: tokenizer)), f"--gguf={tmp_path / 'chat.gguf'}"])
    return tmp_path / "chat.gguf"


def llama_cpp_prompt(file, messages):
    """The ids that llama-server gives to the model for these messages."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))

    command = ["llama-server", "-m", file, "--jinja", "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    prompt = post("apply-template", messages=messages)["prompt"]
                    return post("tokenize", content=prompt, add_special=True)["tokens"]
                except OSError as error:
                    if getattr(error, "code", 503) != 503:  # anything but "still loading"
                        raise
                    time.sleep(0.05)
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
@pytest.mark.parametrize("name", ["mistral", "mistral, starting with text", "llama3", "llama3, no BOS", "no_think"])
def test_llama_cpp_gets_the_prompt_of_transformers(tmp_path, name):
    theirs = tokenizer_with(name.split(",")[0])
    if "," in name:
        theirs.chat_template = theirs.chat_template.replace("bos_token", "'the map'")
    messages = [{"role": "system", "content": "the moon /no_think"}, QUESTION, ANSWER, QUESTION]
    assert llama_cpp_prompt(exported(tmp_path, theirs), messages) == prompt_of(theirs, messages)


@pytest.mark.parametrize("name", ["chatml", "default_system", "no_think", "qwen3", "mistral", "tools"])
def test_only_chatml_is_translated_for_ollama_and_others_keep_their_jinja(tmp_path, name):
    file = exported(tmp_path, theirs := tokenizer_with(name))
    modelfile, is_chatml = file.with_suffix(".Modelfile").read_text(), name in ("chatml", "default_system")
    assert ("TEMPLATE" in modelfile) == is_chatml
    assert ("REQUIRES 0.30" in modelfile) != is_chatml
    assert ("Be kind." in modelfile) == (name == "default_system")
    stored = gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents()
    assert is_chatml or len(stored) - len(theirs.chat_template) > 100
    assert prompt_of(theirs, [QUESTION], chat_template=stored) == prompt_of(theirs, [QUESTION])
