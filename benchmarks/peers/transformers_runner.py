"""transformers on PyTorch: the reference for quality."""

from benchmarks.peers.runner import Runner


class Transformers(Runner):
    package = "transformers"

    def __init__(self, path, precision, threads, setting):
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.torch = torch
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, precision))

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
            return self.model(self.torch.tensor([tokens]), logits_to_keep=rows).logits[0].numpy()
