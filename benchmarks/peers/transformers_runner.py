"""transformers on PyTorch: the reference for quality."""

from benchmarks.peers.runner import Runner

LEAN = "weights widened as they are used"
"""A setting with the same logits in half the memory, for a checkpoint of 16 bits. It is too slow to be raced."""


class Transformers(Runner):
    package = "transformers"

    def __init__(self, path, precision, threads, setting):
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.torch = torch
        dtype = "auto" if setting == LEAN else getattr(torch, precision)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
        if setting == LEAN:
            _widen_on_use(self.model, getattr(torch, precision))

    def generate(self, job):
        prompts = self.torch.tensor(job.prompts)
        with self.torch.inference_mode():
            output = self.model.generate(
                prompts,
                attention_mask=self.torch.ones_like(prompts),
                do_sample=False,
                num_beams=job.beams,
                min_new_tokens=job.new_tokens,
                max_new_tokens=job.new_tokens,
            )
        return output[:, prompts.shape[1] :].tolist()

    def logits(self, tokens, rows):
        with self.torch.inference_mode():
            return self.model(self.torch.tensor([tokens]), logits_to_keep=rows, use_cache=False).logits[0].numpy()


def _widen_on_use(model, dtype) -> None:
    import torch

    class Widened(torch.nn.Module):
        def forward(self, weight):
            return weight.to(dtype)

    for module in list(model.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            torch.nn.utils.parametrize.register_parametrization(module, name, Widened(), unsafe=True)
