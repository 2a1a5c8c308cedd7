"""What a run sends, keeps and reads does not grow with its ranks or with its checkpoints."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook
from stopped_runs import DDP, SAFE, Kills, data, leg, on_two_ranks, saving, stop_after
from toy_runs import VALIDATION, by_iteration

from mmoptim_ext import load_checkpoint
from mmoptim_ext.checkpoints.version import read_run
from mmoptim_ext.run import gradients

pytestmark = pytest.mark.skipif(not Path('/proc/self/io').exists(), reason='It reads /proc.')

WIDTH = 256
GRADIENT_BYTES = 3 * WIDTH * WIDTH * 4
# An epoch has 6 iterations, so the first ends inside a window.
WINDOWS = DDP | dict(
    model=dict(type='ToyNet', width=WIDTH),
    optim_wrapper=dict(optimizer=dict(type='SGD', lr=1e-4), accumulative_counts=4),
    train_dataloader=data(batch_size=2),
    train_cfg=dict(by_epoch=True, max_epochs=3),
)


def bytes_written():
    """Count all that this process has written, to sockets too."""
    return int(Path('/proc/self/io').read_text().split()[3])


def collectives():
    """Count the collectives that the training group has run."""
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


def bytes_in_tensors():
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Measures(Hook):
    def __init__(self, measure, *iterations):
        self.measure, self.iterations, self.values = measure, iterations, []

    def before_train_iter(self, runner, *args, **kwargs):
        if runner.iter in self.iterations:
            self.values.append(self.measure())


def growth(folder, measure, **settings):
    """Return how far `measure` rises from iteration 4 to 16, with our hook and without."""
    found = []
    for safe in (SAFE | dict(save_every_minutes=60), dict(type='ValidatesAside')):
        hook = Measures(measure, 4, 16)
        leg(folder / safe['type'], hook, Kills(17), safe=safe, **settings)
        found.append(hook.values[1] - hook.values[0])
    return found


def traffic(folder):
    never = saving(100, by_epoch=True)
    return dict(
        collectives=growth(folder / 'a', collectives, **WINDOWS | never | VALIDATION),
        sent=growth(folder / 'b', bytes_written, **WINDOWS | never),
    )


@pytest.fixture(scope='module')
def ranks(tmp_path_factory):
    return on_two_ranks(traffic, tmp_path_factory.mktemp('traffic'))


def test_iterations_and_validations_add_no_collective_on_the_training_group(ranks):
    for rank in ranks:
        ours, stocks = rank['collectives']
        assert 0 < ours == stocks


def test_no_gradients_are_sent_when_an_epoch_ends_inside_a_window(ranks):
    for rank in ranks:
        ours, stocks = rank['sent']
        assert stocks > GRADIENT_BYTES
        assert ours < stocks + GRADIENT_BYTES / 10


def held_after_a_resume(folder):
    def held(name, *events, **how):
        before, hook = bytes_in_tensors(), Measures(bytes_in_tensors, 12)
        leg(folder / name, hook, *events, **WINDOWS | saving(100, by_epoch=True), **how)
        return hook.values and hook.values[0] - before

    held('broken', stop_after(3))
    return held('whole'), held('broken', resume=True)


def test_the_saved_gradients_are_dropped_once_they_are_used(tmp_path):
    for unbroken, resumed in on_two_ranks(held_after_a_resume, tmp_path):
        assert resumed < unbroken + GRADIENT_BYTES / 2


def files_opened_by_a_resume(folder):
    settings = by_iteration(40, 1) | DDP
    leg(folder, Kills(30), **settings)
    torch.distributed.barrier()
    opened = set()

    def note(event, arguments):
        if event == 'open' and str(arguments[0]).endswith('.pth'):
            opened.add(Path(arguments[0]).name)

    sys.addaudithook(note)
    assert leg(folder, Kills(30), resume=True, **settings).iter == 30
    return sorted(opened)


def test_a_resume_opens_about_one_of_many_checkpoints(tmp_path):
    first, second = on_two_ranks(files_opened_by_a_resume, tmp_path)
    assert 1 <= len(first) <= 3, first
    assert second == ['iter_30.pth']


def gradients_above_the_bound(folder):
    gradients.MOST_GRADIENT_BYTES = GRADIENT_BYTES
    whole = leg(folder / 'whole', **WINDOWS)
    run = leg(folder, stop_after(2), **WINDOWS)
    states = read_run(load_checkpoint(str(folder / f'resume_iter_{run.iter}.pth')))['ranks']
    run = run.then(leg(folder, resume=True, **WINDOWS))
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=1e-7)
    return [bool(state['gradients']['']['gradients']) for state in states], run.caveats


def test_large_gradients_are_saved_once_as_their_mean(tmp_path):
    has_gradients, caveats = on_two_ranks(gradients_above_the_bound, tmp_path)[0]
    assert has_gradients == [True, False]
    assert len(caveats) == 1
    assert 'up to rounding' in caveats[0]
