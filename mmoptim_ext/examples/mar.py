"""A class-conditional masked autoregressive model (MAR, Li et al. 2024) for the digits.

A transformer sees some patches and gives each hidden one a vector. A small diffusion model,
`diffloss`, draws the patch's pixels given that vector.
"""

import math
import os
from typing import Any

import mmcv
import torch
import torch.nn.functional as F
from mmengine.hooks import EMAHook, Hook
from mmengine.model import BaseModel
from mmengine.registry import HOOKS, MODELS
from torch import Tensor, nn

from ..grouping.tensors import unwrap
from .data import per_sample
from .transformer import PIXELS, TOKENS, blocks, layer_norm, learned, mlp, to_images, to_patches


class DiffusionLoss(nn.Module):
    """With noise e, a patch x becomes x cos(a) + e sin(a). This learns its derivative by a."""

    def __init__(self, width: int, depth: int = 3) -> None:
        super().__init__()
        self.embed = nn.Linear(PIXELS, width)
        self.angle_embed = nn.Linear(8, width)
        self.gains = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.layers = nn.ModuleList(mlp(width) for _ in range(depth))
        self.out = nn.Linear(width, PIXELS)

    def velocity(self, noisy: Tensor, angle: Tensor, condition: Tensor) -> Tensor:
        waves = (angle * torch.arange(1, 9, device=angle.device)).cos()
        condition = condition + self.angle_embed(waves)
        x = self.embed(noisy) + condition
        for gain, layer in zip(self.gains, self.layers):
            x = x + layer(F.layer_norm(x, x.shape[-1:]) * (1 + gain(condition)))
        return self.out(x)

    def forward(self, x: Tensor, condition: Tensor, generator: torch.Generator | None) -> Tensor:
        angle = torch.empty_like(x[..., :1]).uniform_(0, math.pi / 2, generator=generator)
        noise = torch.empty_like(x).normal_(generator=generator)
        cos, sin = angle.cos(), angle.sin()
        predicted = self.velocity(cos * x + sin * noise, angle, condition)
        return (predicted - (cos * noise - sin * x)).square().mean(-1)

    def sample(self, noise: Tensor, condition: Tensor, steps: int = 20) -> Tensor:
        x, turn = noise, math.pi / 2 / steps
        for left in range(steps, 0, -1):
            velocity = self.velocity(x, x.new_tensor([left * turn]), condition)
            x = math.cos(turn) * x - math.sin(turn) * velocity
        return x.clamp(-1, 1)


@MODELS.register_module()
class ExampleMAR(BaseModel):
    def __init__(self, width: int = 64, depth: int = 3, classes: int = 10) -> None:
        super().__init__()
        self.class_embed = nn.Embedding(classes, width)
        self.patch_embed = nn.Linear(PIXELS, width)
        self.mask_token = learned(1, 1, width)
        self.pos_embed = learned(1, TOKENS, width, std=1)
        self.blocks = blocks(width, depth)
        self.norm = layer_norm(width)
        self.diffloss = DiffusionLoss(width)

    def condition(self, patches: Tensor, hidden: Tensor, label: Tensor) -> Tensor:
        tokens = torch.where(hidden[..., None], self.mask_token, self.patch_embed(patches))
        return self.norm(self.blocks(tokens + self.pos_embed + self.class_embed(label)[:, None]))

    def forward(self, img: Tensor, label: Tensor, mode: str = 'loss') -> Any:
        # Held-out losses compare only if every evaluation draws the same masks and noise.
        generator = None if mode == 'loss' else torch.Generator(img.device).manual_seed(0)
        draws = torch.rand(len(img), TOKENS + 1, generator=generator, device=img.device)
        hidden = draws[:, 1:].argsort(1) <= TOKENS * draws[:, :1].sqrt()  # most draws hide many
        patches = to_patches(img)
        error = self.diffloss(patches, self.condition(patches, hidden, label), generator)
        loss = (error * hidden).sum(1) / hidden.sum(1)
        return {'loss': loss.mean()} if mode == 'loss' else per_sample(loss=loss)

    @torch.no_grad()
    def generate(self, label: Tensor, temperature: float = 0.7, seed: int = 0) -> Tensor:
        """Draw one image for each label, a patch at a time in a random order."""
        generator = torch.Generator(label.device).manual_seed(seed)
        patches = self.pos_embed.new_empty(len(label), TOKENS, PIXELS).normal_(generator=generator)
        turns = torch.empty_like(patches[..., 0]).uniform_(generator=generator).argsort(1)
        for turn in range(TOKENS):
            condition, now = self.condition(patches, turns >= turn, label), turns == turn
            patches[now] = self.diffloss.sample(temperature * patches[now], condition[now])
        return to_images(patches)


@HOOKS.register_module()
class ExampleSampleHook(Hook):
    """After training or testing, writes samples.png: generated digits, a column for each class."""

    def __init__(self, rows: int = 5, zoom: int = 6) -> None:
        self.rows, self.zoom = rows, zoom

    def after_run(self, runner: Any) -> None:
        model: Any = unwrap(runner.model)
        label = torch.arange(model.class_embed.num_embeddings, device=model.pos_embed.device)
        averages = [hook for hook in runner.hooks if isinstance(hook, EMAHook)]
        for hook in averages:  # this puts the averaged weights into the model, on all ranks
            hook.before_val_epoch(runner)
        images = F.pad(model.generate(label.repeat(self.rows))[:, 0], (1, 1, 1, 1))
        for hook in averages:
            hook.after_val_epoch(runner)
        sheet = torch.cat([torch.cat(list(row), 1) for row in images.chunk(self.rows)])
        sheet = mmcv.imrescale(sheet.float().cpu().numpy(), self.zoom, interpolation='bicubic')
        path = os.path.join(runner.work_dir, 'samples.png')
        if runner.rank == 0:
            mmcv.imwrite((255 * (1 - sheet.clip(0, 1))).astype('uint8'), path)
            runner.logger.info(f'Generated digits are in {path}')
