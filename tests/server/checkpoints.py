"""Tiny checkpoints for a server of several models. All have the words of tests/backends/native/encoders.py."""

import transformers

from tests.backends.native import encoders

TEMPLATE = "{% for message in messages %}{{ message.content }} [SEP] {% endfor %}"


def write_all(root):
    """By name: three models that write text, of which `base` has no chat template, an encoder and a reranker."""
    folders = {name: root / name for name in ("embed", "rerank", "a", "b", "base")}
    encoders.save(folders["embed"])
    encoders.add_modules(folders["embed"], {"pooling_mode_mean_tokens": True}, "Normalize")
    encoders.save(folders["rerank"], auto=transformers.AutoModelForSequenceClassification, num_labels=1)
    for name, width in {"a": 100, "b": 104, "base": 108}.items():
        encoders.save(folders[name], "qwen3", transformers.AutoModelForCausalLM, intermediate_size=width)
        if name != "base":
            (folders[name] / "chat_template.jinja").write_text(TEMPLATE)
    return folders


def flags_for(folders, *names):
    return [word for name in names for word in ("--model", str(folders[name]), "--name", name)]
