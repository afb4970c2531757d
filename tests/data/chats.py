"""Chat templates in the manners of several families, and tokenizers and files that use them."""

import json

from tests.data.helpers import BYTE_LEVEL
from yalm_jax.data.tokenizer import open_tokenizer

SPECIAL, ORDINARY = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"], ["<think>", "</think>", "<User>"]
END_OF_TEXT, START, END = 258, 259, 260
_ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + _ASK
TAGGED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\n' }}{% endfor %}" + _ASK
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% set thought, _, answer = m.content.removeprefix('<think>').rpartition('</think>') %}"
    "{% if loop.last %}<think>{{ m.reasoning_content or thought }}</think>{% endif %}{{ answer }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}" + _ASK
)
"""Like Qwen3's, it gives only the last turn a block of thought."""
BRACKETS = (
    "{{ bos_token }}{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% for m in turns %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 and turns != messages %}{{ messages[0].content }} {% endif %}"
    "{{ m.content | trim }} [/INST]{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
"""Like Mistral's, it has no generation prompt, and moves the system prompt to the last question."""
UNMARKED = (
    "{% for m in messages %}{% if m.role == 'user' %}<User>{{ m.content }}:{% elif m.role == 'assistant' %}"
    "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
"""Like DeepSeek's, it has a marker that is not a special token."""


def write_tokenizer(folder, template=CHATML, end="<|im_end|>"):
    """A Hugging Face folder with a byte-level vocabulary."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": name, "special": name in SPECIAL, **flags}
        for number, name in enumerate(SPECIAL + ORDINARY, END_OF_TEXT)
    ]
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": end}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(
        json.dumps(BYTE_LEVEL | {"added_tokens": added, "truncation": None})
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"chat_template": template}))
    return open_tokenizer(str(folder))


def dialogue(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def sums(count):
    """Conversations that all differ, of one or two questions, and 26 to 62 tokens."""
    return [
        dialogue(f"{n}+1?", f"{n + 1}{'!' * (n % 7)}", *(["And?", "No."] if n % 3 == 2 else []))
        for n in range(count)
    ]


def write_chats(file, conversations):
    file.write_text("".join(json.dumps({"messages": one}) + "\n" for one in conversations))
    return file


def stored(store, name):
    """The ids and the loss mask of each conversation in a split."""
    split = store.split(name)
    places = zip(split.conversations.starts, split.conversations.lengths, strict=True)
    spans = [[(int(start), int(start + length))] for start, length in places]
    return [(tuple(split.read(span).tolist()), tuple(split.read_mask(span).tolist())) for span in spans]
