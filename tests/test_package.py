"""The package as a whole: what importing it does, its layers, and its documented examples."""

import ast
import doctest
import importlib
import pkgutil
import re
import subprocess
import sys

import pytest
from mmengine.config import Config
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, Registry
from processes import ROOT, child_env

import mmoptim_ext
from mmoptim_ext.registry import register

LAYERS = ['grouping', 'runtime', 'optimizers', 'resume', 'hooks', 'explain', 'cli']
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(mmoptim_ext.__path__, 'mmoptim_ext.')
    if not re.search('examples|__main__', module.name)
]


def test_importing_needs_no_extras_and_leaves_loading_alone():
    script = """
import sys, torch
from mmengine.runner.checkpoint import CheckpointLoader
sys.modules.update(mmcv=None, sklearn=None)
before = dict(CheckpointLoader._schemes), torch.load, torch.optim.AdamW.step
import mmoptim_ext, mmoptim_ext.cli
assert before == (CheckpointLoader._schemes, torch.load, torch.optim.AdamW.step)
assert 'mmoptim_ext.examples' not in sys.modules
"""
    assert subprocess.run([sys.executable, '-c', script], env=child_env()).returncode == 0


def test_a_pasted_class_of_the_same_name_is_replaced_with_a_warning():
    root = Registry('pasted', scope='mmengine')
    child = Registry('pasted', parent=root, scope='project')
    child.register_module(module=type('MAROptimWrapperConstructor', (), {}))
    with pytest.warns(UserWarning, match='is replaced'):
        register(root)(mmoptim_ext.MAROptimWrapperConstructor)
    assert child.get('MAROptimWrapperConstructor') is OPTIM_WRAPPER_CONSTRUCTORS.get(
        'MAROptimWrapperConstructor'
    )


@pytest.mark.parametrize('layer', LAYERS)
def test_imports_point_one_way(layer):
    forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], 'examples'}
    for path in (ROOT / 'mmoptim_ext' / layer).glob('*.py'):
        imports = [
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        ]
        used = {(node.module or '').split('.')[0] for node in imports if node.level == 2}
        assert not used & forbidden, path


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {'__name__': 'manual'}
    for block in re.findall(r'^```python\n(.*?)^```', text, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
        if 'optimizer' in (wrapper := namespace.pop('optim_wrapper', {})):
            # Building the constructor checks every key.
            wrapper = Config(dict(wrapper)).to_dict()
            name = wrapper.pop('constructor', 'GroupedOptimWrapperConstructor')
            OPTIM_WRAPPER_CONSTRUCTORS.get(name)(wrapper, wrapper.pop('paramwise_cfg', None))
    for target, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r'[^\w\- ]', '', h).lower().replace(' ', '-') for h in headings
            ]
