import itertools
import json

import pytest

from mmoptim_ext.cli import main


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def save(cfg):
        if not isinstance(cfg, dict):
            return str(cfg)
        path = tmp_path / f'config{next(numbers)}.json'
        path.write_text(json.dumps(cfg))
        return str(path)

    return save


@pytest.fixture
def run(save, capfd, monkeypatch):
    monkeypatch.setenv('COLUMNS', '160')
    monkeypatch.delenv('FORCE_COLOR', raising=False)

    def run(cfg, *flags, status=0):
        capfd.readouterr()
        assert main(['explain', *map(save, (cfg, *flags))]) == status
        captured = capfd.readouterr()
        return captured.err if status == 2 else captured.out

    return run


@pytest.fixture
def read(run):
    def read(cfg, *flags, status=0):
        data = json.loads(run(cfg, '--json', *flags, status=status))
        return {row['name']: row for row in data['parameters']}, data

    return read
