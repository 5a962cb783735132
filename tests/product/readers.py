"""What the reader of each page already has: data, and tiny stand-ins for their own models.

A prelude writes its files into the current folder. It returns names by a cue, and the first block that holds the cue
gets them.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import tokenizers
import torch
import transformers

import unspool
from tests.actions.support import write_fast
from tests.backends.adapters.home_made import Preallocated, Transformer
from tests.backends.torch.tiny import build, randomise, tiny_config
from tests.media.tiny import tiny_janus
from tests.support.gguf_files import tiny_model
from tests.support.models import SMOL
from unspool.actions import BinCodec
from unspool.media import MediaVocab


def actions():
    random = np.random.default_rng(0)
    episodes = [
        np.column_stack([np.cumsum(random.uniform(-0.03, 0.03, (40, 7)), 0), np.arange(40) // 20]) for _ in range(4)
    ]
    policy, state = build("llama", vocab_size=259 + 1024), episodes[0][0]
    policy.save_pretrained("policy")
    write_fast(Path("fast"), [bytes([a, b]) for a in range(7) for b in range(256)] + [bytes([a]) for a in range(256)])
    arm = SimpleNamespace(follow=len)
    return {
        "ActionCodec.fit(": {"episodes": episodes, "state": state, "prompt": [1, 5], "arm": arm},
        "Segment(": {"left": state, "right": state, "joints": BinCodec(dims=8), "hand": BinCodec(dims=8)},
        "LogitsProcessor(": {"model": policy, "ids": torch.tensor([[1, 5]])},
        "FastCodec.load(": {"bar": 3, "eos": 1},
    }


def constraints():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    prompts = [f'Ana, 29: {{"name": "Ana", "age": 29}}\n{person}: ' for person in ("Mara, 34", "Jon, who is 50")]
    return {"LogitsProcessor(": {"tokenizer": tokenizer, "model": model, "prompts": prompts}}


def media():
    words = ["<pad>", "<s>", "</s>", "seven", "two", "moving", "left"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained("digits-model")
    build("llama", max_position_embeddings=512).save_pretrained("digits-model")
    ids = {"text": range(3, 7), "codes": range(20, 37), "timestamps": range(40, 44)}
    tags = {"image_start": 10, "image_end": 11, "video_start": 12, "video_end": 13}
    MediaVocab(height=8, width=8, palette=list(range(0, 256, 15))[:17], **ids, **tags).save("digits-model")
    frames = np.random.default_rng(0).integers(17, size=(4, 8, 8))
    return {"image_tokens(": {"codes": frames[0], "frames": frames}, "janus(": {"model": tiny_janus(), "ids": [1, 5]}}


class Thinker(torch.nn.Module):
    """Keeps its state in its attributes."""

    def __init__(self):
        super().__init__()
        self.table, self.blocks = torch.nn.Embedding(256, 256), torch.nn.ModuleList([torch.nn.Module()])
        self.blocks[0].attn_S, self.blocks[0].attn_z = torch.zeros(256), torch.zeros(1)

    def reset_thought(self, batch):
        self.thought = torch.zeros(batch, 256)

    def tick_chunk(self, ids):
        logits = self.thought + self.table(ids).cumsum(1)
        self.thought = logits[:, -1]
        return logits

    def forward(self, ids):
        return self.table(ids).cumsum(1)


def models():
    tiny_model("granite-Q4_K_M.gguf")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("llama"), image_token_index=90)
    llava = randomise(transformers.LlavaForConditionalGeneration(config))
    inputs = {"input_ids": torch.tensor([[1, *[90] * 4, 7]]), "pixel_values": torch.zeros(1, 3, 8, 8)}
    PIL.Image.new("RGB", (80, 20), "red").save("photo.png")  # A wide image has few tiles.
    return {
        "t5-small": {"unspool": unspool, "model": build("llama")},
        "whisper-tiny": {"extractor": transformers.WhisperFeatureExtractor(), "audio": np.zeros(16_000, np.float32)},
        "processor(": {"model": llava, "processor": lambda **_: inputs, "image": None, "text": None},
    }


def own_models():
    thinker, transformer = Thinker(), Transformer()
    embed, mix, head = (np.random.default_rng(0).normal(0, 0.1, size) for size in ((256, 64), (64, 64), (64, 256)))
    engine, amateur = (unspool.load(build("llama", num_hidden_layers=depth)) for depth in (6, 1))
    return {
        "from_cached(": {"transformer": transformer, "Cache": Preallocated},
        "def dola(": {"engine": engine, "amateur": amateur, "prompts": [[1, 5], [7]]},
        "from_function(": {"torch": torch, "model": thinker},
        "from_recurrent(": {
            "np": np,
            "embed": embed,
            "mix": mix,
            "head": head,
        },
        "check_backend(": {"uncached_model": lambda tokens: thinker(torch.tensor([tokens]))[0].detach()},
    }


def workspace():
    Path("train.txt").write_text("".join(f"Crate {number} holds figs .\n" for number in range(100, 210)))
    return {}


PRELUDES = {
    f"{prelude.__name__}.md": prelude for prelude in (actions, constraints, media, models, own_models, workspace)
}
