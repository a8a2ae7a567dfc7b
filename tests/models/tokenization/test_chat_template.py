"""Chat templates render as in transformers, within limits on time and memory."""

import pytest

from nq.models.tokenization import chat_template
from nq.models.tokenization.chat_template import render_chat_prompt
from nq.models.tokenization.tokenizer import Tokenizer
from tests.models.tiny_models import VOCABULARIES


def test_templates_support_transformers_extensions():
    template = (
        "{% for m in messages %}\n  {%- generation %}{{ m.content }}{% endgeneration -%}\n"
        "{% break %}{% endfor %}{{ eos_token }}{{ strftime_now('%Y') | length }}"
    )
    assert (
        render_chat_prompt(template, Tokenizer(VOCABULARIES[None]), "{{ hi }}") == "{{ hi }}</s>4"
    )


def test_tojson_and_variables_match_transformers():
    template = (
        "{{ {'b': '<é>', 'a': 1} | tojson }}{{ ['é', 2] | tojson(true, separators=(';', '=')) }}"
        "{{ unk_token + pad_token }}{{ documents is none }}"
    )
    tokenizer = Tokenizer(VOCABULARIES[None] | {"tokenizer.ggml.padding_token_id": 5})
    expected = '{"b": "<é>", "a": 1}["\\u00e9";2]<unk><think>True'
    assert render_chat_prompt(template, tokenizer, "hi") == expected


@pytest.mark.parametrize(
    "template", ["{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "{{ 9 ** (9**8) > 1 }}"]
)
def test_template_that_never_ends_times_out(template, monkeypatch):
    monkeypatch.setattr(chat_template, "TIMEOUT", 0.2)
    with pytest.raises(ValueError, match=r"did not finish in 0\.2 seconds"):
        render_chat_prompt(template, Tokenizer(VOCABULARIES[None]), "hi")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% set n = namespace(s='x') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "more than 16 MiB",
        ),
        ("{{ 'x'.ljust(2**50) }}", "more than 16 MiB"),
        ("{{ messages[0].content * 2**20 }}", "2,097,152 characters"),
    ],
)
def test_template_memory_is_limited(template, message, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_BYTES", 16 << 20)
    with pytest.raises(ValueError, match=message):
        render_chat_prompt(template, Tokenizer(VOCABULARIES[None]), "hi")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_invalid_template_raises(template, message):
    with pytest.raises(ValueError, match=message):
        render_chat_prompt(template, Tokenizer(VOCABULARIES[None]), "hi")
