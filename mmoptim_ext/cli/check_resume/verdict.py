"""Finds where the records of two runs differ, and whether the resume is the cause."""

import itertools
from typing import NamedTuple

from mmengine.dist import all_gather_object, get_rank, is_distributed

from .record import Record

_DECLARE = 'state_dict() and load_state_dict()'
# EMAHook(update_buffers=True) fails on extra state that is not a tensor.
_IN_A_MODULE = "Save a module's state as a tensor, by get_extra_state() and set_extra_state()."
#: Where state was lost if this aspect differs first. Each aspect affects only those below it.
_ADVICE = dict(
    batch=f'Give {_DECLARE} to the sampler, data set or hook that keeps state. The cache of a '
    'transform such as CachedMosaic starts empty unless the data set saves it. That changes only '
    'the augmentation, which you may accept.',
    inputs=f'The data preprocessor, or one of its batch_augments, keeps state. {_IN_A_MODULE}',
    lr=f'Give {_DECLARE} to the hook or scheduler that sets the lr.',
    model=f'A module, a hook or the optimizer keeps state. {_IN_A_MODULE} Give others {_DECLARE}.',
)
_ASPECTS = list(_ADVICE)


class Difference(NamedTuple):
    """The first value of one aspect that differs in one iteration. The earliest sorts first."""

    iteration: int
    aspect: int
    text: str

    def explains(self, other: 'Difference') -> bool:
        return self.iteration <= other.iteration and self.aspect <= other.aspect


def differences(unbroken: list[Record], other: list[Record]) -> list[Difference]:
    """Compare this rank's records, and return the differences of all ranks."""
    found = []
    rank = f' on rank {get_rank()}' if is_distributed() else ''
    for iteration, pair in enumerate(itertools.zip_longest(unbroken, other), start=1):
        for index, aspect in enumerate(_ASPECTS):
            first, second = (record.get(aspect, {}) if record else {} for record in pair)
            if names := [name for name in first | second if first.get(name) != second.get(name)]:
                values = ' against '.join(one.get(names[0], 'nothing') for one in (first, second))
                text = f'{names[0]} differs in iteration {iteration}{rank}:\n  {values}'
                found.append(Difference(iteration, index, text))
    return list(itertools.chain(*all_gather_object(found)))


def verdict(found: list[Difference], noise: list[Difference]) -> str:
    """Judge what the resumed run differs in. `noise` is what differs with no resume at all."""
    if not found:
        return "The resume is exact: batches, model's inputs, lr, losses and weights are the same."
    if unexplained := [one for one in found if not any(other.explains(one) for other in noise)]:
        first = min(unexplained)
        return f'The resume is NOT exact. {first.text}\n{_ADVICE[_ASPECTS[first.aspect]]}'
    first = min(noise, key=lambda one: (one.aspect, one.iteration))
    if _ASPECTS[first.aspect] != 'model':
        return (
            f'The resume cannot be judged, as two runs differ even without one. {first.text}\n'
            'Look for an unseeded generator, or a dependence on the time or the order of a set.'
        )
    return (
        'Batches, inputs and lr resume exactly. Losses and weights cannot be judged, as two runs '
        f'differ even without a resume. {first.text}\nMost likely the kernels are not '
        'deterministic. Check again with --cfg-options randomness.deterministic=True'
    )
