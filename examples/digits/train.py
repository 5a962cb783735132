"""Train a small Llama on handwritten digits: python examples/digits/train.py FOLDER"""

import argparse
import time
from pathlib import Path

import corpus
import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

IMAGES_PER_STEP, CLIPS_PER_STEP = 16, 2
CAPTION_DROPOUT = 0.3
CAPTION_WEIGHT = 5.0  # One word beside 64 pixels would hardly count otherwise.
FAST_BFLOAT16 = bool(getattr(torch.cpu, "get_capabilities", dict)().get("avx512_bf16"))  # Older torch cannot tell.


def new_model():
    config = LlamaConfig(
        vocab_size=len(corpus.ID),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=512,
        rope_parameters={"rope_type": "default", "rope_theta": 200.0},  # Short waves tell neighbouring pixels apart.
        bos_token_id=corpus.BOS,
        eos_token_id=corpus.EOS,
    )
    return LlamaForCausalLM(config)


def new_tokenizer():
    tokenizer = Tokenizer(models.WordLevel(corpus.ID))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", corpus.BOS)])
    tokenizer.add_special_tokens([token for token in corpus.ID if token not in corpus.WORDS])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def loss_of(model, sequences):
    tokens = torch.tensor(sequences)
    with torch.autocast("cpu", torch.bfloat16, enabled=FAST_BFLOAT16):
        logits = model(tokens[:, :-1], use_cache=False).logits
    weights = torch.ones(len(corpus.ID))
    weights[corpus.VOCAB.text_ids.tolist()] = CAPTION_WEIGHT
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten(), weights)


def train(model, steps):
    images, held_images, labels, held_labels = corpus.split()
    held_out = [corpus.image_example(*pair, dropped=False) for pair in zip(held_images, held_labels, strict=True)]
    rng = np.random.default_rng(0)

    def draw(count):
        return [(images[k], labels[k], rng.random() < CAPTION_DROPOUT) for k in rng.integers(len(images), size=count)]

    matrices = [p for name, p in model.named_parameters() if "proj" in name]
    others = [p for name, p in model.named_parameters() if "proj" not in name]
    optimizers = [
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=3e-3, betas=(0.9, 0.95), weight_decay=0.0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1, 2 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    for step in range(1, steps + 1):
        image_loss = loss_of(model, [corpus.image_example(*drawn) for drawn in draw(IMAGES_PER_STEP)])
        clip_loss = loss_of(model, [corpus.clip_example(*drawn, rng) for drawn in draw(CLIPS_PER_STEP)])
        (image_loss + clip_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 100 == 0 or step == steps:
            with torch.no_grad():
                held_loss = loss_of(model, held_out)
            print(f"step {step}: images {image_loss:.3f}, clips {clip_loss:.3f}, held out {held_loss:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()
    started = time.perf_counter()
    torch.manual_seed(0)
    model = new_model()
    corpus.VOCAB.save(arguments.folder)
    new_tokenizer().save_pretrained(arguments.folder)
    train(model, arguments.steps)
    model.save_pretrained(arguments.folder)
    print(
        f"{model.num_parameters():,} parameters in {time.perf_counter() - started:.0f} s "
        f"({time.process_time():.0f} CPU s, {torch.get_num_threads()} threads)"
    )


if __name__ == "__main__":
    main()
