"""Another class with one of our names never runs unnoticed."""

import json
import re
import sys
import uuid

import pytest
import yaml
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, Registry
from processes import ROOT
from toy_runs import ToyNet, config, log_of, optim, train, write_config

import mmoptim_ext
from mmoptim_ext.cli import imports, main

pytestmark = pytest.mark.filterwarnings('ignore:.*is replaced by the one in mmoptim_ext')
MAR = 'MAROptimWrapperConstructor'
SHORT = dict(train_cfg=dict(by_epoch=True, max_epochs=1))
PASTED = """
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS

@OPTIM_WRAPPER_CONSTRUCTORS.register_module(force={force})
class MAROptimWrapperConstructor(DefaultOptimWrapperConstructor):
    def __init__(self, optim_wrapper_cfg, paramwise_cfg=None):
        super().__init__(optim_wrapper_cfg, dict(calls_add_params=True))

    def add_params(self, params, module):
        for name, param in module.named_parameters():
            spared = param.ndim == 1 or name == 'head.weight'
            params.append(dict(params=[param], weight_decay=0 if spared else self.base_wd))
"""


@pytest.fixture(params=[False])
def pasted(request, tmp_path, monkeypatch):
    """The name of a module with a MAR constructor that has a local edit."""
    name = f'pasted_{uuid.uuid4().hex}'
    (tmp_path / f'{name}.py').write_text(PASTED.format(force=request.param))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, '_imported', {})
    monkeypatch.setitem(OPTIM_WRAPPER_CONSTRUCTORS.module_dict, MAR, getattr(mmoptim_ext, MAR))
    yield name
    sys.modules.pop(name, None)


def save(path, *modules, constructor='MAR', **overrides):
    custom_imports = dict(imports=['toy_runs', *modules])
    wrapper = optim(constructor)
    return write_config(
        path, custom_imports=custom_imports, optim_wrapper=wrapper, **SHORT | overrides
    )


def explained(capsys, *arguments, status=0):
    assert main(['explain', *arguments, '--json']) == status
    return json.loads(capsys.readouterr().out)


def head_decay(run):
    groups = mmoptim_ext.load_checkpoint(str(run / 'epoch_1.pth'))['optimizer']['param_groups']
    return next(g['weight_decay'] for g in groups if 'head.weight' in g['param_names'])


@pytest.mark.parametrize('pasted', [False, True], indirect=True)
@pytest.mark.parametrize('old_first', [False, True])
@pytest.mark.parametrize('keeps_import', [False, True])
def test_diff_compares_a_pasted_class_with_ours(tmp_path, capsys, pasted, old_first, keeps_import):
    old = save(tmp_path / 'old.py', pasted)
    new = save(tmp_path / 'new.py', *[pasted] * keeps_import, 'mmoptim_ext')
    order = 1 if old_first else -1
    first, second = [old, new][::order]
    data = explained(capsys, first, '--diff', second, status=1)
    assert data['constructors'] == [f'{pasted}.{MAR}', f'mmoptim_ext.{MAR}'][::order]
    assert data['differences'] == [
        dict(name='head.weight', changes=dict(weight_decay=[0, 0.1][::order]))
    ]


def test_diff_refuses_to_put_our_class_in_place_of_a_train_scripts(tmp_path, capsys, pasted):
    old, new = save(tmp_path / 'old.py'), save(tmp_path / 'new.py', constructor='mmoptim_ext.MAR')
    for first, second in (old, new), (new, old):
        assert main(['explain', first, '--diff', second]) == 2
        assert f"constructor='my_module.{MAR}'" in capsys.readouterr().err
    old = save(tmp_path / 'old.py', constructor=f'{pasted}.MAR')
    assert explained(capsys, old, '--diff', new, status=1)['constructors'][0] == f'{pasted}.{MAR}'


def test_both_spellings_that_the_warning_advises_work(tmp_path, capsys, pasted):
    path = save(tmp_path / 'c.py', 'mmoptim_ext', pasted)
    data = explained(capsys, path, '--strict', status=1)
    assert data['groups'][0]['constructor'] == f'{pasted}.{MAR}'
    ours, theirs = re.findall(r"'(\S+\.\S+)'", data['warnings'][0])
    for name, decay in (ours, 0.1), (theirs, 0):
        data = explained(
            capsys, path, '--strict', '--cfg-options', f'optim_wrapper.constructor={name}'
        )
        assert data['parameters'][-2]['weight_decay'] == decay


def test_a_pasted_class_under_another_name_leaves_ours_alone(tmp_path, capsys, pasted):
    (tmp_path / f'{pasted}.py').write_text(PASTED.format(force=f'False, name={pasted!r}'))
    data = explained(capsys, save(tmp_path / 'c.py', pasted), '--strict')
    assert data['groups'][0]['constructor'] == f'mmoptim_ext.{MAR}'


def test_train_warns_of_a_namesake(tmp_path, capsys, pasted):
    assert main(['train', save(tmp_path / 'c.py', 'mmoptim_ext', pasted)]) == 0
    assert capsys.readouterr().out.count(f'stands for {pasted}.{MAR}') == 1


def test_our_hook_warns_of_a_namesake_in_a_child_scope(tmp_path, monkeypatch):
    monkeypatch.setattr(OPTIM_WRAPPER_CONSTRUCTORS, '_children', {})
    child = Registry('constructor', parent=OPTIM_WRAPPER_CONSTRUCTORS, scope='toy_project')
    child.register_module(module=type(MAR, (mmoptim_ext.CLIPOptimWrapperConstructor,), {}))
    for scope, count in ('toy_project', 1), ('mmengine', 0):
        runner = train(tmp_path / scope, optim_wrapper=optim('MAR'), default_scope=scope, **SHORT)
        assert log_of(runner).count(f"'{MAR}' stands for") == count


def test_diff_sees_a_namesake_of_a_scheduler(tmp_path, capsys, pasted, monkeypatch):
    registry, ours = mmoptim_ext.registry.OURS['WarmupAnnealingLR']
    monkeypatch.setitem(registry.module_dict, 'WarmupAnnealingLR', ours)
    (tmp_path / f'{pasted}.py').write_text(
        'from mmengine import PARAM_SCHEDULERS, optim\n'
        '@PARAM_SCHEDULERS.register_module()\nclass WarmupAnnealingLR(optim.PolyLR): pass'
    )
    scheduler = dict(type='WarmupAnnealingLR')
    keys = dict(param_scheduler=scheduler, train_cfg=dict(by_epoch=True, max_epochs=4))
    old, new = save(tmp_path / 'old.py', pasted, **keys), save(tmp_path / 'new.py', **keys)
    assert len(explained(capsys, new, '--diff', old, status=1)['differences']) == 12


@pytest.mark.parametrize('pasted', [True], indirect=True)
@pytest.mark.parametrize('kind', ['py', 'lazy.py', 'yaml', 'json'])
def test_the_dotted_name_cannot_be_shadowed(tmp_path, capsys, pasted, kind):
    __import__(pasted)
    data = config(
        tmp_path / 'run',
        optim_wrapper=optim('mmoptim_ext.MAR', dict(type='mmoptim_ext.FastLamb', weight_decay=0.1)),
        param_scheduler=dict(type='mmoptim_ext.WarmupAnnealingLR', curve='constant'),
        custom_hooks=[dict(type='mmoptim_ext.SafeResumeHook')],
        **SHORT,
    ).to_dict()
    code = '\n'.join(f'{key} = {value!r}' for key, value in data.items())
    texts = {'py': code, 'lazy.py': f'from torch import nn\n{code}', 'yaml': yaml.dump(data)}
    path = tmp_path / f'c.{kind}'.replace('.lazy', '_lazy')
    path.write_text(texts.get(kind, json.dumps(data)))
    assert hasattr(build_optim_wrapper(ToyNet(), Config.fromfile(path).optim_wrapper), 'plan')
    assert (
        explained(capsys, str(path), '--strict')['groups'][0]['constructor'] == f'mmoptim_ext.{MAR}'
    )
    assert main(['train', str(path)]) == 0
    assert head_decay(tmp_path / 'run') == 0.1
    assert 'stands for' not in capsys.readouterr().out


@pytest.mark.parametrize('is_lazy', [False, True])
def test_the_manuals_steps_from_a_pasted_class(tmp_path, capsys, pasted, is_lazy):
    old, new = tmp_path / 'old.py', tmp_path / 'new.py'
    save(old, pasted)
    if is_lazy:
        code = re.sub(r'custom_imports = .*', '', old.read_text()).replace(repr(MAR), MAR)
        old.write_text(f'from {pasted} import {MAR}\n{code}')
    blocks = re.findall(r'```py\w*\n(.*?)```', (ROOT / 'docs/migrating.md').read_text(), re.DOTALL)
    new.write_text(blocks[is_lazy].replace('Grouped', 'MAR'))
    assert main(['explain', str(old), '--diff', str(new)]) == 1
    out = capsys.readouterr().out
    assert f'{pasted}.{MAR} -> mmoptim_ext.{MAR}' in out
    assert 'weight_decay: 0 -> 0.1\n    head.weight' in out
    assert main(['train', str(new)]) == 0
    assert head_decay(tmp_path / 'run') == 0.1
