"""Conversations, and chat templates in the manner of well-known ones. Their generation tags are for the oracle."""

import json
import random
import re

import transformers
from bases import ENGLISH, llama3_tokenizer, mistral_tokenizer, qwen_tokenizer

LLAMA3 = """{{- bos_token }}
{%- for m in messages %}
    {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' }}
    {%- if m.role == 'assistant' %}
        {%- generation %}{{- m.content | trim + '<|eot_id|>' }}{%- endgeneration %}
    {%- else %}{{- m.content | trim + '<|eot_id|>' }}{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{%- endif %}"""
# The system message moves to the last question, and turns must alternate.
MISTRAL = """{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}{{- bos_token }}
{%- for m in turns %}
    {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{- raise_exception('roles must alternate') }}{%- endif %}
    {%- if m.role == 'user' %}
        {{- '[INST] ' + (messages[0].content + '\\n\\n' if has_system and loop.revindex <= 2 else '') }}
        {{- m.content + '[/INST]' }}
    {%- else %}{%- generation %}{{- ' ' + m.content | trim + eos_token }}{%- endgeneration %}{%- endif %}
{%- endfor %}"""
# Only the last answer has its thoughts, and gets empty ones if it has none.
QWEN3 = """{%- for m in messages %}{{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- set thoughts = parts[0].split('<think>')[-1].strip('\\n') if parts[1:] else '' %}
        {%- generation %}
        {{- ('<think>\\n' + thoughts + '\\n</think>\\n\\n' if loop.last else '') }}
        {{- parts[-1].lstrip('\\n') + '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}{{- m.content + '<|im_end|>' }}{%- endif %}{{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""
MANNERS = {
    "llama3": (llama3_tokenizer, LLAMA3, ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]),
    "mistral": (mistral_tokenizer, MISTRAL, ["[INST]", "[/INST]"]),
    "qwen3": (qwen_tokenizer, QWEN3, []),
}


def chat_tokenizer(manner):
    """Its template has no generation tags, like most real ones."""
    make, template, controls = MANNERS[manner]
    tokenizer = make()
    tokenizer.add_tokens(controls, special_tokens=True)
    tokenizer.chat_template = re.sub(r"\{%- (end)?generation %\}", "", template)
    return tokenizer


def with_generation_tags(chatml_template):
    """A template that writes a turn in one expression, so that transformers marks the assistant's."""
    turn = re.search(r"\{\{ ?'<\|im_start\|>' \+ message.*?\}\}", chatml_template, re.DOTALL)[0]
    answer = "{{ '<|im_start|>assistant\\n' }}{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    branch = "{% if message.role == 'assistant' %}" + answer + "{{ '\\n' }}{% else %}" + turn + "{% endif %}"
    return chatml_template.replace(turn, branch)


def as_transformers_has_it(folder, messages, tagged=None):
    """The ids, and True for the assistant's."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tagged = tagged or with_generation_tags(tokenizer.chat_template)
    found = tokenizer.apply_chat_template(
        messages, chat_template=tagged, return_dict=True, return_assistant_tokens_mask=True
    )
    assert found["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    return found["input_ids"], found["assistant_masks"]


def conversations(count, odd=False, seed=0):
    chance = random.Random(seed)
    edges = ["", "", " ", "\n", "\n\n", "학교 ☀️", "{{ x }}", "\ufdd01\ufdd0"] if odd else [""]

    def turn(role):
        thoughts = "<think>\nhm\n</think>\n\n" * (odd and role == "assistant" and chance.random() < 0.3)
        text = chance.choice(edges) + " ".join(chance.choices(ENGLISH, k=chance.randint(1, 3))) + chance.choice(edges)
        return {"role": role, "content": thoughts + text}

    roles = (["system"] * (chance.random() < 0.3) + ["user", "assistant"] * chance.randint(1, 3) for _ in range(count))
    return [list(map(turn, some)) for some in roles]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path
