"""LAMB and Muon by their definitions, one tensor at a time in float64."""

import math

import torch

DEFAULTS = dict(lr=1e-3, weight_decay=0.01, momentum=0.95, nesterov=True, ns_steps=5, scale='adamw')


def by_the_formulas(weight, grads, **options):
    lr, decay, momentum, nesterov, steps, scale = (DEFAULTS | options).values()
    w, m = weight.detach().double().flatten(1), 0
    rows, columns = w.shape
    s = dict(
        adamw=0.2 * max(rows, columns) ** 0.5,
        original=max(1, rows / columns) ** 0.5,
        spectral=(rows / columns) ** 0.5,
    )[scale]
    for grad in grads:
        g = grad.double().flatten(1)
        m = momentum * m + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if nesterov else m
        x = (u.T if rows > columns else u) / max(u.norm(), 1e-7)
        for _ in range(steps):
            a = x @ x.T
            x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
        w = (1 - lr * decay) * w - lr * s * (x.T if rows > columns else x)
    return w.view(weight.shape)


def error(found, expected):
    return float((found.detach().double() - expected).norm() / expected.norm())


def by_pieces(weight, grads, split=1, stacked=False, transposed=False, **options):
    """Apply the formulas to each matrix in a weight, as if it were a weight of its own."""
    if stacked:
        experts = zip(weight, grads.transpose(0, 1))
        return torch.stack([by_pieces(*e, split, False, transposed, **options) for e in experts])
    if transposed:
        flipped = by_pieces(weight.transpose(0, 1), grads.transpose(1, 2), split, **options)
        return flipped.transpose(0, 1)
    sizes = [len(weight) // split] * split if isinstance(split, int) else split
    pieces = zip(weight.split(sizes), grads.split(sizes, 1))
    return torch.cat([by_the_formulas(w.contiguous(), g, **options) for w, g in pieces])


class Formula(torch.optim.Optimizer):
    """The definition, one tensor at a time, in float64."""

    def __init__(self, params, **options):
        defaults = dict(betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01, max_weight_norm=math.inf)
        super().__init__(params, dict(defaults, bias_correction=True, always_adapt=True) | options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (beta1, beta2), decay = group['betas'], group['weight_decay']
            for param in (p for p in group['params'] if p.grad is not None):
                w, g = param.double(), param.grad.double()
                t, m, v = self.state.get(param, (0, 0, 0))
                t, m, v = t + 1, beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
                self.state[param] = t, m, v
                if group['bias_correction']:
                    m, v = m / (1 - beta1**t), v / (1 - beta2**t)
                u = m / (v.sqrt() + group['eps']) + decay * w
                trust = 1
                if (decay or group['always_adapt']) and w.norm() > 0 and u.norm() > 0:
                    trust = min(w.norm(), group['max_weight_norm']) / u.norm()
                param.copy_(w - group['lr'] * trust * u)
