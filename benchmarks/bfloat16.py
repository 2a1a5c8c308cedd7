"""Fine-tunes a pretrained language model in float32, and in bfloat16 with and without masters.

It downloads the model. The text is the documentation of Python that comes with `pydoc`: 30 updates
of 128 tokens with AdamW at lr 2e-5, and 8 x 128 other tokens for the held-out loss.
"""

import argparse
from pydoc_data.topics import topics

import torch
from mmengine.logging import MMLogger
from transformers import AutoModelForCausalLM, AutoTokenizer

from mmoptim_ext import MAROptimWrapperConstructor

DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


class Float32Products(torch.overrides.TorchFunctionMode):
    """Multiplies as a GPU does, with float32 sums that are rounded once. Most CPUs would crawl."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and args[0].is_cpu:
            return func(*(a if a is None else a.float() for a in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def held_out_loss(model, batches, dtype=torch.float32):
    """Round the weights to `dtype`. The rest is float32, so that only the weights differ."""
    weights = {name: tensor.to(dtype).float() for name, tensor in model.named_parameters()}
    with torch.no_grad():
        return torch.func.functional_call(model, weights, batches, dict(labels=batches)).loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('model', nargs='?', default='HuggingFaceTB/SmolLM2-135M-Instruct')
    name = parser.parse_args().model
    MMLogger.get_instance('benchmark', log_level='ERROR')
    tokens = AutoTokenizer.from_pretrained(name)(' '.join(topics.values()), verbose=False).input_ids
    rows = torch.tensor(tokens[: 128 * 38], device=DEVICE).view(-1, 128)
    rows = rows[torch.randperm(38, generator=torch.Generator().manual_seed(0))]
    print('| weights | held-out loss before | after | rounded to bfloat16 | moved in bfloat16 |')
    print('|---' + '|--:' * 4 + '|')
    for dtype, masters in (torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE).eval()
        start = [param.detach().bfloat16().clone() for param in model.parameters()]
        before = held_out_loss(model, rows[30:])
        optimizer = dict(type='AdamW', lr=2e-5, betas=(0.9, 0.95), weight_decay=0.02)
        cfg = dict(optimizer=optimizer, clip_grad=dict(max_norm=1.0), master_weights=masters)
        wrapper = MAROptimWrapperConstructor(cfg)(model)
        for batch in rows[:30].split(1):
            with Float32Products():
                loss = model(batch, labels=batch).loss
            wrapper.update_params(loss)
        moved = sum((p.bfloat16() != s).sum() for p, s in zip(model.parameters(), start))
        share = moved / sum(map(torch.numel, start))
        label = str(dtype).removeprefix('torch.') + ('' if masters else ', `master_weights=False`')
        after, rounded = (held_out_loss(model, rows[30:], d) for d in (dtype, torch.bfloat16))
        print(f'| {label} | {before:.3f} | {after:.3f} | {rounded:.3f} | {share:.0%} |', flush=True)


if __name__ == '__main__':
    main()
