"""The package as a whole: what importing it does, its layers, and its documented examples."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys

import pytest
from mmengine.config import Config
from mmengine.registry import HOOKS, OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS, Registry
from processes import ROOT, child_env
from toy_runs import build

import mmoptim_ext
from mmoptim_ext.registry import register

# Each line may import from the lines before it, and from itself.
LAYERS = [
    {'checks', 'logs', 'registry', 'version'},
    {'kernels', 'compat'},
    {'grouping', 'checkpoints'},
    {'update'},
    {'schedulers', 'optimizers'},
    {'hooks', 'strategies', 'saved_state'},
    {'ema'},
    {'constructors', 'run'},
    {'cli'},
    {'__init__', '__main__', 'examples'},
]
SOURCES = {
    path.relative_to(ROOT).with_suffix('').parts: ast.parse(path.read_text())
    for path in (ROOT / 'mmoptim_ext').rglob('*.py')
}
PAGES = [ROOT / 'README.md', ROOT / 'CHANGELOG.md', *sorted(ROOT.glob('docs/*.md'))]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(mmoptim_ext.__path__, 'mmoptim_ext.')
    if not re.search('examples|__main__|triton', module.name)  # these need optional packages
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


def test_a_pasted_class_of_the_same_name_is_replaced_with_a_warning(monkeypatch):
    monkeypatch.setattr('mmoptim_ext.registry.OURS', {})  # or later tests would see this registry
    root = Registry('pasted', scope='mmengine')
    child = Registry('pasted', parent=root, scope='project')
    child.register_module(module=type('MAROptimWrapperConstructor', (), {}))
    with pytest.warns(UserWarning, match='is replaced'):
        register(root)(mmoptim_ext.MAROptimWrapperConstructor)
    assert child.get('MAROptimWrapperConstructor') is OPTIM_WRAPPER_CONSTRUCTORS.get(
        'MAROptimWrapperConstructor'
    )


def imports(module, tree):
    """Yield the full name of all that a module imports, however it is spelt."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split('.') for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = [*module[: -node.level]] if node.level else []
            start += node.module.split('.') if node.module else []
            yield from ([*start, alias.name] for alias in node.names)


def level(name):
    return next((i for i, layer in enumerate(LAYERS) if name in layer), len(LAYERS))


def test_imports_point_one_way():
    assert all(level(module[1]) < len(LAYERS) for module in SOURCES)
    upward = [
        ('.'.join(module), '.'.join(name))
        for module, tree in SOURCES.items()
        for name in imports(module, tree)
        if name[0] == 'mmoptim_ext' and module[1] != 'examples'
        if level([*name, ''][1]) > level(module[1])
    ]
    assert not upward


def private_names(module, tree):
    for name in imports(module, tree):
        yield from name if name[0] != 'mmoptim_ext' else ()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
            'self',
            'cls',
            'super()',
        ):
            yield node.attr
        elif isinstance(node, ast.Call) and re.match(r'\w+attr\((?!self,)', ast.unparse(node)):
            yield from (a.value for a in node.args[1:2] if isinstance(a, ast.Constant))


def test_private_names_of_other_packages_stay_in_compat_and_kernels():
    found = []
    for module, tree in SOURCES.items():
        own = {getattr(node, 'name', None) for node in ast.walk(tree)} | {
            '_make',
            '_replace',
            '_exit',
        }
        own |= {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == 'self'
        }
        if module[1] not in ('compat', 'kernels'):
            names = {name for name in private_names(module, tree) if re.match('_[^_]', name)}
            found += [('.'.join(module), name) for name in names - own]
        assert ['unittest'] not in [name[:1] for name in imports(module, tree)]
    assert not found


def test_public_classes_document_their_arguments():
    classes = [getattr(mmoptim_ext, name) for name in mmoptim_ext.__all__]
    taking = [c for c in classes if inspect.isclass(c) and inspect.isfunction(c.__init__)]
    assert not [cls for cls in taking if 'Args:' not in cls.__doc__]


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


def build_configs(namespace):
    """Build the parts of a config that a block of the manual has set."""
    assert not [key for key in namespace if key.endswith(('_optim_wrapper', 'paramwise_cfg'))]
    if wrapper := Config(dict(namespace.pop('optim_wrapper', {}))).to_dict():
        # Building the constructor checks every key. A fragment takes its optimizer from a base.
        name = wrapper.pop('constructor', 'GroupedOptimWrapperConstructor')
        paramwise_cfg = wrapper.pop('paramwise_cfg', None)
        if not any('optimizer' in v for v in wrapper.values() if isinstance(v, dict)):
            wrapper.setdefault('optimizer', dict(type='SGD', lr=0.1, weight_decay=0.1))
        OPTIM_WRAPPER_CONSTRUCTORS.get(name)(wrapper, paramwise_cfg)
    schedulers = namespace.pop('param_scheduler', [])
    wrapper = build(rules=[dict(match='head', group='head')])
    built = [
        PARAM_SCHEDULERS.build(
            dict(end=100 if cfg.get('by_epoch', True) else 10_000) | cfg,
            default_args=dict(optimizer=wrapper, epoch_length=100),
        )
        for cfg in (schedulers if isinstance(schedulers, list) else [schedulers])
    ]
    assert 'lr' in wrapper.get_lr(), built  # this is when overlaps are refused
    for hook in (*namespace.pop('custom_hooks', []), *namespace.pop('default_hooks', {}).values()):
        HOOKS.build(hook).after_run(None)


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {'__name__': 'manual'}
    for block in re.findall(r'^```python\n(.*?)^```', text, re.DOTALL | re.MULTILINE):
        exec(block, namespace)
        build_configs(namespace)
    for target, anchor in re.findall(r'\]\((?!http)([^)#]*)#?([^)]*)\)', text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r'^#+ (.*)', linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r'[^\w\- ]', '', h).lower().replace(' ', '-') for h in headings
            ]


def test_troubleshooting_quotes_real_messages():
    def words(node):
        if isinstance(node, ast.JoinedStr):
            return ''.join(map(words, node.values))
        return str(node.value) if isinstance(node, ast.Constant) else '...'

    messages = '\n'.join(words(node) for tree in SOURCES.values() for node in ast.walk(tree))
    page = (ROOT / 'docs/troubleshooting.md').read_text()
    quotes = re.findall(r'^\| "(.*?)" \|', page, re.MULTILINE)
    assert quotes and not [quote for quote in quotes if quote not in messages]


def test_the_site_lists_every_page_and_the_changelog_this_release():
    listed = re.findall(r'"(\S+\.md)"', (ROOT / 'zensical.toml').read_text())
    assert sorted(ROOT / name for name in listed) == sorted(PAGES)
    release = mmoptim_ext.__version__.rpartition('.')[0]
    assert f'\n## {release}\n' in (ROOT / 'CHANGELOG.md').read_text()
