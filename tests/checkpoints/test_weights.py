"""The one way in for weights: any format and scheme, fitted to the model or refused."""

import functools
import http.server
import json
import pathlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from mmengine import load
from mmengine.registry import MODELS
from mmengine.runner import checkpoint as stock
from safetensors.torch import save_file
from toy_runs import (
    VALIDATION,
    NormNet,
    ToyData,
    ToyNet,
    assert_same_weights,
    by_iteration,
    make_runner,
    optim,
    resume,
    train,
    write_config,
)

from mmoptim_ext import ConfigError
from mmoptim_ext.checkpoints.weights import read_checkpoint
from mmoptim_ext.cli import main

SAFE = dict(type='SafeResumeHook')
STILL = dict(optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.0)), **by_iteration(1))
TESTING = {key.replace('val', 'test', 1): value for key, value in VALIDATION.items()}
RUNNERS = pytest.mark.parametrize('runner_type', ['Runner', 'FlexibleRunner'])


def shuffled(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape, generator=generator))
    return model


def score(folder, path, *flags, **config):
    """Return the status of `mmoptim test`, and its predictions."""
    out, config = folder / 'out.pkl', write_config(folder / 'test.py', **TESTING | config)
    status = main(['test', config, str(path), '--out', str(out), *flags])
    return status, None if status else [sample['error'] for sample in load(out)]


def predictions(model):
    x = ToyData().inputs
    errors = [sample['error'] for sample in model.eval()(x, x.sum(1), 'predict')]
    return pytest.approx(errors, rel=1e-4, abs=1e-5)


@MODELS.register_module(force=True)
class ChangingNet(ToyNet):
    def __init__(self, compiled=False, more=False, **kwargs):
        super().__init__(**kwargs)
        if compiled:
            self.blocks[1] = torch.compile(self.blocks[1], backend='eager')
        if more:
            self.blocks.append(torch.nn.Linear(6, 6))

    def init_weights(self):
        """MMEngine's own fails on a compiled part."""


@RUNNERS
@pytest.mark.parametrize('hook', ['EMAHook', 'FastEMAHook'])
@pytest.mark.parametrize('was_compiled', [False, True])
def test_a_resume_after_torch_compile_was_added_or_removed(
    tmp_path, was_compiled, hook, runner_type
):
    same = dict(custom_hooks=[SAFE, dict(type=hook, momentum=0.5)], runner_type=runner_type)
    before, after = (dict(type='ChangingNet', compiled=c) for c in (was_compiled, not was_compiled))
    same |= by_iteration(4, interval=2)
    train(tmp_path, model=before, **same)
    explicit = was_compiled and runner_type == 'Runner'
    resume(tmp_path / 'new', tmp_path / 'iter_2.pth', explicit, model=after, **same)
    for part in ('state_dict', 'ema_state_dict'):
        both = (
            read_checkpoint(folder / 'iter_4.pth')[part] for folder in (tmp_path, tmp_path / 'new')
        )
        torch.testing.assert_close(*(list(weights.values()) for weights in both), rtol=0, atol=0)


@RUNNERS
def test_only_load_from_may_leave_a_tensor_out(tmp_path, capsys, runner_type):
    train(tmp_path, runner_type=runner_type, **by_iteration(2))
    path = tmp_path / 'iter_2.pth'
    grown = dict(model=dict(type='ChangingNet', more=True), runner_type=runner_type)
    with pytest.raises(ConfigError, match='right shape for blocks.3.weight, blocks.3.bias'):
        train(tmp_path / 'resumed', path, **grown)
    frozen = optim(rules=[dict(match='blocks.3', freeze=True)])
    with pytest.raises(ConfigError, match='right shape for blocks.3.weight'):
        train(tmp_path / 'resumed', path, optim_wrapper=frozen, **grown)
    assert score(tmp_path, path, **grown)[0] == 2
    assert 'blocks.3.weight' in capsys.readouterr().err
    assert score(tmp_path, path, model=dict(type='ToyNet', width=5))[0] == 2
    assert 'embed.weight' in capsys.readouterr().err
    model = train(tmp_path / 'new', load_from=str(path), **grown, **STILL).model
    assert model.head.weight.equal(read_checkpoint(path)['state_dict']['head.weight'])


def test_a_file_of_which_nothing_fits_is_refused(tmp_path, capsys):
    torch.save(dict(model=ToyNet().state_dict(), epoch=3), path := tmp_path / 'other.pth')
    with pytest.raises(ConfigError, match='The file has model, epoch, and the model has embed'):
        train(tmp_path, load_from=str(path))
    assert score(tmp_path, path)[0] == 2
    assert 'No tensor of' in capsys.readouterr().err


@RUNNERS
@pytest.mark.parametrize('name', ['plain.safetensors', 'ours.safetensors', 'foreign.pth'])
def test_each_way_in_reads_each_format(tmp_path, capsys, name, runner_type):
    model, path = shuffled(ToyNet()), tmp_path / name
    save_file(model.state_dict(), tmp_path / 'plain.safetensors')
    foreign = dict(state_dict=model.state_dict(), optimizer=[{}], meta=None, ema_state_dict=None)
    torch.save(foreign, tmp_path / 'foreign.pth')
    assert (
        main(['export', str(tmp_path / 'foreign.pth'), '-o', f'{tmp_path}/ours.safetensors']) == 0
    )
    same = dict(runner_type=runner_type, custom_hooks=[SAFE, dict(type='FastEMAHook')])
    assert_same_weights(train(tmp_path, load_from=str(path), **same, **STILL), model)
    assert score(tmp_path, path, **same) == (0, predictions(model))
    capsys.readouterr()
    assert main(['inspect', str(path), '--json']) == 0
    assert json.loads(capsys.readouterr().out)['sound']
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ConfigError, match='cut short'):
        read_checkpoint(path)


def test_an_adapter_is_tested_over_its_base(tmp_path, capsys):
    torch.save(shuffled(NormNet()).state_dict(), base := tmp_path / 'base.pth')
    same = dict(model=dict(type='NormNet'), load_from=str(base))
    wrapper = optim(rules=[dict(match='blocks', freeze=True)])
    model = train(tmp_path, optim_wrapper=wrapper, **same, **by_iteration(3)).model
    for name, hooks in ('adapter.pth', []), ('adapter.safetensors', [dict(type='EMAHook')]):
        path = tmp_path / name
        assert main(['export', str(tmp_path), '--trained-only', '-o', str(path)]) == 0
        assert score(tmp_path, path, custom_hooks=hooks, **same) == (0, predictions(model))
    assert 'they differ' not in capsys.readouterr().out
    assert score(tmp_path, path, model=same['model'])[0] == 0
    assert 'frozen weights (blocks.0.weight, ' in capsys.readouterr().out


@MODELS.register_module(force=True)
class LeanNet(ToyNet):
    def state_dict(self, *args, **kwargs):
        whole = super().state_dict(*args, **kwargs)
        return {key: whole[key] for key, param in self.named_parameters() if param.requires_grad}


def test_a_file_without_optimizer_state_knows_what_a_rule_left_out(tmp_path):
    """So it is with the best file. In a test, no rule freezes anything."""
    same = dict(model=dict(type='LeanNet'), **by_iteration(2))
    same['default_hooks']['checkpoint']['save_optimizer'] = False
    model = train(
        tmp_path, optim_wrapper=optim(rules=[dict(match='blocks', freeze=True)]), **same
    ).model
    assert score(tmp_path, tmp_path / 'iter_2.pth', **same) == (0, predictions(model))


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Serves `tmp_path`."""
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f'http://127.0.0.1:{server.server_port}'
        server.shutdown()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """Makes `s3://bucket` stand for `tmp_path`."""
    backend = SimpleNamespace(get=lambda name: (tmp_path / name.split('/', 3)[3]).read_bytes())
    real = stock.get_file_backend
    monkeypatch.setattr(
        stock, 'get_file_backend', lambda p, **kw: backend if '://' in p else real(p, **kw)
    )
    return 's3://bucket'


def test_two_urls_that_end_in_one_name(tmp_path, url):
    for seed in (1, 2):
        (tmp_path / str(seed)).mkdir()
        torch.save(shuffled(model := ToyNet(), seed).state_dict(), tmp_path / f'{seed}/model.pth')
        runner = train(tmp_path / f'run{seed}', load_from=f'{url}/{seed}/model.pth', **STILL)
        assert_same_weights(runner, model)
    with pytest.raises(ConfigError, match='Cannot download .*404'):
        read_checkpoint(f'{url}/3/model.pth')


def test_other_ranks_wait_for_rank_0s_download(tmp_path, url):
    torch.save({'a': 1}, tmp_path / 'a.pth')
    seen = []
    for rank in (1, 0):
        with (
            mock.patch.object(stock, 'get_dist_info', return_value=(rank, 2)),
            mock.patch('torch.distributed.barrier') as barrier,
            mock.patch('torch.hub.get_dir', return_value=(cache := tmp_path / f'cache{rank}')),
        ):
            barrier.side_effect = lambda cache=cache: seen.append(cache.exists())
            assert read_checkpoint(f'{url}/a.pth') == {'a': 1}
    assert seen == [False, True]


def test_every_scheme_is_restricted(tmp_path, url, s3, monkeypatch):
    weights = shuffled(ToyNet()).state_dict()
    torch.save(dict(state_dict=weights, source=pathlib.PurePosixPath('x')), tmp_path / 'a.pth')
    save_file(weights, tmp_path / 'a.safetensors')
    monkeypatch.setenv('MMENGINE_HOME', str(tmp_path))
    zoo = dict(far=f'{url}/a.pth', near='a.pth')
    (tmp_path / 'open_mmlab.json').write_text(json.dumps(zoo))
    for name in (f'{url}/a.pth', f'{s3}/a.pth', 'open-mmlab://far', 'open-mmlab://near'):
        with pytest.raises(ConfigError, match='PurePosixPath.*--trust-checkpoint'):
            make_runner(tmp_path / 'run').load_checkpoint(name)
        trusting = make_runner(tmp_path / 'run', custom_hooks=[SAFE | dict(trust=True)])
        trusting.load_checkpoint(name)
        assert trusting.model.head.weight.equal(weights['head.weight'])
    for name in (f'{url}/a.safetensors', f'{s3}/a.safetensors'):
        assert main(['export', name, '-o', str(tmp_path / 'b.pth')]) == 0
        assert_same_weights(tmp_path / 'b.pth', trusting)
        assert main(['inspect', name]) == 0


def test_a_resume_from_s3_is_exact(tmp_path, s3):
    same = dict(model=dict(type='ToyNet', dropout=0.2), **by_iteration(8, interval=3))
    whole = train(tmp_path, **same)
    assert_same_weights(train(tmp_path / 'new', f'{s3}/iter_3.pth', **same), whole)
