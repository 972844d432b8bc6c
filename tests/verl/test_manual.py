"""The manual's programs that need Ray, and the example that needs transformers."""

import re

import pytest

from tests import support
from tests.support.manual import block


def test_the_storage_backend(ray, capsys):
    program = block("verl.md", "registers the backend").given({"ray.init()\n": ""})  # this process is a driver already
    program.start()
    assert capsys.readouterr().out.endswith(program.output)


@pytest.mark.thorough
def test_grpo_trains_a_language_model(cluster, tmp_path):
    """Tiny models with random weights stand in for the two downloads."""
    import tokenizers
    import transformers

    example = support.ROOT / "examples/grpo_llm.py"
    words = ["<end>", *sorted(set(re.findall(r"[A-Za-z]+", example.read_text())))]
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<end>", pad_token="<end>")
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=16, n_layer=1, n_head=1, **ends)
    config.id2label, config.label2id = {0: "NEGATIVE", 1: "POSITIVE"}, {"NEGATIVE": 0, "POSITIVE": 1}
    for name, kind in [("policy", transformers.GPT2LMHeadModel), ("judge", transformers.GPT2ForSequenceClassification)]:
        kind(config).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    options = ["--model", tmp_path / "policy", "--reward-model", tmp_path / "judge", "--steps", 3, "--memory", "32MiB"]
    done = support.python(example, *options)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^step +(\d)", done.stdout, re.M) == ["1", "2", "3"] and "weights: 2 sample" in done.stdout
