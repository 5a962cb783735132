"""The torch back end against transformers' `generate()`, on one model object, with the same threads.

Run as `python -m benchmarks.torch_backend [CASE ...]`. It uses a CUDA GPU in bfloat16, or else the CPU in float32.
"""

import argparse
import copy
import functools
import json
import string
import time

import jsonschema
import llguidance.hf
import llguidance.torch
import numpy as np
import tokenizers
import torch
import transformers

import unspool
from benchmarks.timing import alternate, hardware, paired_ratio, seconds, table
from unspool.text.tokenizer import load_tokenizer

CASES = ("stream", "batch", "beams", "schema", "recurrent")
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
RANDOM_SIZES = {"cuda": (128_256, 2048, 8192, 16, 32), "cpu": (4096, 128, 256, 2, 4)}
"""On a GPU, those of Llama 3.2 1B."""
FIELDS = {
    "city": {"enum": ["Lisbon", "Oslo", "Quito", "Hanoi"]},
    "age": {"type": "integer", "minimum": 10, "maximum": 99},
    "member": {"type": "boolean"},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 4, "maxItems": 4}
"""Every value is bounded, so that even a random model writes about the same amount each time."""
CONSTRAINT = unspool.JsonSchema(SCHEMA, whitespace=False)
"""The peer's separators are fixed too. Free to choose, a random model writes hundreds of spaces."""


def random_llama(device):
    sizes = dict(zip(SIZES, RANDOM_SIZES[device], strict=True))
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=sizes["num_attention_heads"] // 4, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).eval()


def random_tokenizer(size):
    """Byte-level BPE, trained on random words and on records, so that the schema's words are tokens as usual."""
    generator = np.random.default_rng(0)
    words = map("".join, generator.choice(list(string.ascii_lowercase), (size, 6)).tolist())
    records = [
        {"city": city, "age": age, "member": age < 50} for city in FIELDS["city"]["enum"] for age in range(10, 100)
    ]
    core = tokenizers.ByteLevelBPETokenizer()
    texts = [" ".join(words), json.dumps(records * 10)]
    core.train_from_iterator(texts, size, min_frequency=1, show_progress=False, special_tokens=["<pad>", "<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), eos_token="</s>"
    )


def workload(case, generator):
    """Prompt lengths, new tokens and beams."""
    if case == "batch":
        return generator.integers(8, 97, 32).tolist(), generator.integers(8, 49, 32).tolist(), 1
    return {"stream": ([32], [64], 1), "beams": ([512], [32], 4), "schema": ([32], [200], 1)}[case]


class SchemaMask:
    """llguidance's own mask for `generate()`, with the separators that unspool writes."""

    def __init__(self, vocabulary):
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, defaults=layout)
        self.matcher = llguidance.LLMatcher(vocabulary, grammar)
        self.bits = llguidance.torch.allocate_token_bitmask(1, vocabulary.vocab_size)
        self.started = False

    def __call__(self, ids, scores):
        if self.started:
            self.matcher.consume_token(int(ids[0, -1]))
        self.started = True
        llguidance.torch.fill_next_token_bitmask(self.matcher, self.bits)
        llguidance.torch.apply_token_bitmask_inplace(scores, self.bits.to(scores.device))
        return scores


def compiled(model):
    """The same weights with a static cache, and with the steps after the prompt compiled as `generate()` does it.

    `generate()` compiles neither beam search nor on the CPU, so here `forward` does, and beams are reordered in place.
    """
    torch.compiler.reset()  # Each case gets code for its own shapes.
    clone = copy.copy(model)
    clone.generation_config = copy.deepcopy(model.generation_config)
    clone.generation_config.update(cache_implementation="static", disable_compile=True)
    step = torch.compile(model.forward, **transformers.CompileConfig().to_dict())

    @functools.wraps(model.forward)
    def forward(**inputs):
        return (step if inputs["input_ids"].shape[1] == 1 else model.forward)(**inputs)

    def reorder(cache, order):
        for layer in cache.layers:
            layer.keys.copy_(layer.keys[order])
            layer.values.copy_(layer.values[order])
        return cache

    clone.forward, clone._reorder_cache = forward, reorder
    return clone


def with_transformers(model, prompts, limits, beams, vocabulary):
    """One left-padded batch. Its rows stay in the batch until the longest is done, as they do after an end token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    options = {"max_new_tokens": max(limits), "num_beams": beams, "do_sample": False, "pad_token_id": 0}
    if vocabulary:
        options |= {"logits_processor": [SchemaMask(vocabulary)], "eos_token_id": vocabulary.eos_token}
    output = model.generate(ids, attention_mask=mask, **options)
    rows = [row[width : width + limit] for row, limit in zip(output.tolist(), limits, strict=True)]
    # unspool stops as soon as the value is complete, so it writes no end token.
    return [row[:-1] if vocabulary and row[-1] == vocabulary.eos_token else row for row in rows]


def with_unspool(engine, prompts, limits, beams, vocabulary):
    engine.clear_cache()
    requests = [unspool.Request(prompt, max_tokens=limit) for prompt, limit in zip(prompts, limits, strict=True)]
    options = {"constraint": CONSTRAINT} if vocabulary else {"ignore_eos": True}
    return [result.tokens for result in engine.generate_batch(requests, beams=beams, speculate=False, **options)]


def compare(case, model, tokenizer, repeats, compiles):
    generator = np.random.default_rng(0)
    lengths, limits, beams = workload(case, generator)
    prompts = [generator.integers(100, min(len(tokenizer), 20_000), length).tolist() for length in lengths]
    vocabulary = llguidance.hf.from_tokenizer(tokenizer, model.config.vocab_size) if case == "schema" else None
    own_tokenizer, outputs = load_tokenizer(tokenizer), {}

    def timed(name, function, runner):
        """Both functions end by reading the tokens, which waits for the GPU."""
        return seconds(lambda: outputs.update({name: function(runner, prompts, limits, beams, vocabulary)}))

    def ours():
        # A new engine each time, so that none of its threads is there while transformers runs. Its first run warms it.
        with unspool.load(model, tokenizer=own_tokenizer) as engine:
            timed("unspool", with_unspool, engine)
            return timed("unspool", with_unspool, engine)

    peers = {"eager": model} | ({"compiled": compiled(model)} if compiles else {})
    contenders = {name: functools.partial(timed, name, with_transformers, peer) for name, peer in peers.items()}
    times = alternate(contenders | {"unspool": ours}, repeats, warmups=2 if compiles else 1)
    if vocabulary:
        for (tokens,) in outputs.values():
            jsonschema.validate(json.loads(tokenizer.decode(tokens, skip_special_tokens=True)), SCHEMA)
    for name, measured in times.items():
        same = sum(tokens == eager for tokens, eager in zip(outputs[name], outputs["eager"], strict=True))
        speed_up = None if name == "unspool" else paired_ratio(measured, times["unspool"])
        yield name, measured, speed_up, sum(map(len, outputs[name])), f"{same} of {len(prompts)}"


def recurrent_cost(repeats):
    """Milliseconds a token of a small random Mamba, after a short history and after a long one."""
    config = transformers.MambaConfig(vocab_size=1024, hidden_size=128, num_hidden_layers=4)

    def after(length):
        times = []

        def clock(tokens, logits):
            times.append(time.perf_counter())
            return logits

        engine.generate([5] * length, max_tokens=100, ignore_eos=True, logits_processors=[clock])
        return float(np.median(np.diff(times))) * 1000

    with unspool.load(transformers.MambaForCausalLM(config)) as engine:
        costs = alternate({"16": lambda: after(16), "4,000": lambda: after(4000)}, 3 * repeats)
    return table(["Mamba, tokens so far", "ms a token"], costs.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="'random' needs no download")
    parser.add_argument("--device", choices=RANDOM_SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--compiled", action="store_true", help="also time generate() under torch.compile")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cases, device = arguments.cases or CASES, arguments.device
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases: {sorted(unknown)}")
    print(torch.cuda.get_device_name() if device == "cuda" else "No GPU is in use: these figures are the CPU's.")
    print(f"{torch.get_num_threads()} threads, {hardware()}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    if compared := [case for case in cases if case != "recurrent"]:
        if arguments.model == "random":
            model = random_llama(device)
            tokenizer = random_tokenizer(model.config.vocab_size)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
            tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
        model.generation_config.eos_token_id = None
        print(f"{arguments.model}, {model.num_parameters():,} parameters, {model.dtype}", flush=True)
        for case in compared:
            rows = compare(case, model, tokenizer, arguments.repeats, arguments.compiled)
            print("\n" + table([case, "seconds", "unspool's speed-up", "tokens out", "same as eager"], rows))
    if "recurrent" in cases:
        print(recurrent_cost(arguments.repeats))


if __name__ == "__main__":
    main()
