"""A lower lr for the tensors that predict deformable offsets."""

from collections.abc import Iterable, Sequence
from functools import partial

from ..effects import Context, Effect, Rule, Source
from ..tensors import TensorInfo

DCN_KEYWORDS = ('offset', 'attention_weights', 'center_feature_scale_proj', 'alpha_beta')


class OffsetRule(Rule):
    """`dcn_lr_mult`: scales the lr of each tensor whose name contains one of the keywords."""

    stage = 1  # after the user's rules, so that it can warn if they scale the same offsets

    def __init__(self, lr_mult: float, keywords: Sequence[str]) -> None:
        effect = partial(Effect, source=Source(key='dcn_lr_mult'), lr_mult=lr_mult)
        self.by_keyword = {
            word: effect(reason=f'dcn_lr_mult (the name contains {word!r})') for word in keywords
        }

    def effect(self, tensor: TensorInfo) -> Effect | None:
        return next((e for word, e in self.by_keyword.items() if word in tensor.name), None)

    def effects(self, context: Context) -> Iterable[tuple[TensorInfo, Effect]]:
        found = list(super().effects(context))
        if not found:
            context.warn(
                'dcn_lr_mult has no offsets to act on: no name contains any of the dcn_keywords '
                f'{list(self.by_keyword)}.'
            )
        # Warn of a second factor only if it names the offsets. One for the whole backbone is fine.
        doubled = {
            other.source.label: tensor.name
            for tensor, effect in found
            for other in context.effects[tensor]
            if 1 not in (effect.lr_mult, other.lr_mult)
            and any(word in other.source.label for word in self.by_keyword)
        }
        for label, name in doubled.items():
            context.warn(
                f'dcn_lr_mult and {label} both scale the lr of offsets such as {name}, and '
                'factors multiply. Keep one of them.'
            )
        return found
