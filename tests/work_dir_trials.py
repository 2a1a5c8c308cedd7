"""Draws what a user does in one folder, and holds each step against a model of the rules.

`python tests/work_dir_trials.py FIRST COUNT` runs many seeds, and tests/run/ a few.
"""

import collections
import contextlib
import dataclasses
import hashlib
import io
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from mmengine.hooks import Hook
from stopped_runs import Killed, Kills, data, leg, stop_after
from toy_runs import VALIDATION, loader

from mmoptim_ext import ConfigError
from mmoptim_ext.checkpoints.folder import Folder

STEPS = 12


@dataclasses.dataclass(eq=False)
class Save:
    """A file as it was written. Its `line` is all that the run had saved before."""

    kind: str
    iteration: int
    config: tuple
    line: list
    digest: str = ''
    weights: str = ''


def digest(path):
    return hashlib.sha1(Path(path).read_bytes()).hexdigest()


class Witness(Hook):
    """Sees one start from outside. From its `dies_at`th change on, the file system does nothing."""

    def __init__(self, user, line, dies_at):
        self.user, self.line, self.dies_at = user, list(line), dies_at
        self.changes, self.written, self.loaded, self.has_begun = 0, [], None, False

    def after_load_checkpoint(self, runner, checkpoint):
        self.loaded = self.user.saves[checkpoint['meta']['mark']]

    def before_train_epoch(self, runner):
        self.has_begun = True

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint['meta']['mark'] = len(self.user.saves)
        self.user.saves.append(Save('', checkpoint['meta']['iter'], self.user.config, []))
        self.checkpoint = checkpoint

    def watch(self, change):
        def watched(path, *target, **options):
            self.changes += str(path).startswith(str(self.user.top))
            if self.changes >= self.dies_at:
                raise Killed
            change(path, *target, **options)
            if target and str(path).endswith('.pth.partial') and hasattr(self, 'checkpoint'):
                self.note(Path(target[0]))

        return watched

    def note(self, path):
        save = self.user.saves[-1]
        if not save.digest:  # or else it is a copy of the best file
            save.kind = {'best': 'best', 'resume': 'extra'}.get(path.name.split('_')[0], 'regular')
            save.iteration, save.digest = self.checkpoint['meta']['iter'], digest(path)
            save.weights = repr([t.tolist() for t in self.checkpoint['state_dict'].values()])
            save.line = [*self.line, *self.written]
            self.written.append(save)


class User:
    def __init__(self, top, seed):
        self.top, self.rng, self.counts = top, random.Random(seed), collections.Counter()
        choice = self.rng.choice
        self.work_dir, self.by_epoch = top / 'a/run', choice([False, True])
        self.saving = dict(
            type='CheckpointHook',
            by_epoch=self.by_epoch,
            max_keep_ckpts=choice([-1, -1, 1, 3]),
            filename_tmpl=choice([None, None, 'step_{}_r50.pth', 'ckpt/step_{:03d}.pth']),
            save_best=choice([None, 'toy/loss']),
            out_dir=choice([None, None, str(top / 'out')]),
        )
        self.runner_type = choice(['Runner', 'Runner', 'FlexibleRunner'])
        self.lr, self.batch, self.length = 0.01, 2, 12  # the length is in updates
        self.saves, self.line, self.story = [], [], []
        self.may_vanish, self.damaged = set(), set()
        self.is_fragile = False

    @property
    def config(self):
        return self.lr, self.batch, self.length

    def settings(self):
        count = 4 // self.batch  # an update has 4 samples, and an epoch 3 updates
        train_cfg = dict(by_epoch=False, max_iters=self.length * count, val_interval=3 * count)
        if self.by_epoch:
            train_cfg = dict(by_epoch=True, max_epochs=self.length // 3)
        sampler = 'DefaultSampler' if self.by_epoch else 'InfiniteSampler'
        return VALIDATION | dict(
            runner_type=self.runner_type,
            val_dataloader=loader(shuffle=False, size=4),
            train_dataloader=data(sampler, size=12, batch_size=self.batch),
            train_cfg=train_cfg,
            optim_wrapper=dict(optimizer=dict(type='SGD', lr=self.lr), accumulative_counts=count),
            default_hooks=dict(checkpoint=self.saving | dict(interval=1 if self.by_epoch else 3)),
            log_processor=dict(by_epoch=self.by_epoch),
        )

    def on_disk(self):
        """Return the path of each save that is there. One outside `earlier/` is preferred."""
        out_dir = self.top / 'out/run'
        paths = [*self.work_dir.rglob('*.pth'), *out_dir.rglob('*.pth')]
        found = {digest(p): p for p in sorted(paths, key=lambda p: 'earlier' not in p.parts)}
        return {save: found[save.digest] for save in self.saves if save.digest in found}

    def tip(self, line):
        """Rule 3: the last sound checkpoint of the latest start, or the one that it began with."""
        paths = self.on_disk()
        usable = [s for s in line if s.kind != 'best' and (s in paths or s.kind == 'parent')]
        here = [
            s
            for s in usable
            if s is line[-1] or 'earlier' not in paths.get(s, Path('earlier')).parts
        ]
        return here[-1] if here else None

    def would_resume(self):
        series = [(self.saving['out_dir'], self.saving['filename_tmpl'])]
        with contextlib.suppress(ConfigError):
            path = Folder(self.work_dir, series).newest(tell=lambda message: None)
            return path and next(save for save in self.saves if save.digest == digest(path))
        return None

    def start(self, save, **how):
        """Train from `save`, which is None for a fresh start, and stop in one of four ways."""
        rng, old_line, old_tip = self.rng, self.line, self.tip(self.line)
        ending = rng.choice(['SIGTERM', 'SIGKILL', 'SIGKILL in a file operation', 'the end'])
        line = [*save.line, save] if save else []
        witness = Witness(self, line, rng.randint(1, 14) if 'file' in ending else 10**9)
        first = save.iteration if save else 0
        if save and (self.by_epoch or save.config[2] == self.length):  # it counts anew
            first = first * save.config[1] // self.batch
        at = first + rng.choice([1, 1, 2, 4, 7, 12])
        events = dict(SIGTERM=[stop_after(at)], SIGKILL=[Kills(at - 1)]).get(ending, [])
        is_finished = first * self.batch >= 4 * self.length
        self.story[-1] += f' {how} from {save and save.iteration}, {ending} at {at}'
        names = 'replace', 'rename', 'remove', 'unlink'
        with mock.patch.multiple(os, **{n: witness.watch(getattr(os, n)) for n in names}):
            try:
                leg(self.work_dir, witness, *events, **self.settings(), **how)
            except ConfigError as error:
                is_idle = is_finished and (save.config != self.config or save.kind == 'parent')
                is_hopeless = not save and self.damaged and 'damaged' in str(error)
                assert is_hopeless or (is_idle and 'train nothing' in str(error)), error
                self.counts['refused'] += 1
                return
        self.counts[ending] += 1
        if witness.changes < witness.dies_at or witness.loaded:
            assert witness.loaded is save, 'another file was resumed'
        written, is_fresh = witness.written, not (save or how)
        is_slip = is_fresh and old_tip and old_tip.config == self.config

        def line_after(saves):
            is_displaced = not is_slip or any(save.kind == 'regular' for save in saves)
            return [*line, *saves] if is_displaced else old_line[: old_line.index(old_tip) + 1]

        lines = [line_after(written)]
        if witness.changes >= witness.dies_at:  # the start or the last save may not yet count
            lines += [line_after(written[:-1])] + [old_line] * (not witness.has_begun)
        found = self.would_resume()
        self.line = next((line for line in lines if self.tip(line) is found), lines[0])
        self.is_fragile = witness.changes >= witness.dies_at
        self.allow_deletions([*line, *written], written)

    def allow_deletions(self, line, written):
        """Rule 1. A regular file is saved again when `save_best` has found a new best score."""
        for index, save in enumerate(line if written else ()):
            later, keep = line[index + 1 :], self.saving['max_keep_ckpts']
            regular = {(s.iteration, s.weights) for s in later if s.kind == 'regular'}
            if save.kind == 'regular':
                is_saved_again = (save.iteration, save.weights) in regular
                is_replaced = is_saved_again or 0 < keep <= len(regular)
            else:
                is_replaced = any((s.kind == 'best') == (save.kind == 'best') for s in later)
            if is_replaced:
                self.may_vanish.add(save)

    # What a user does

    def restart(self):
        self.start(None)

    def resume(self):
        self.start(self.tip(self.line), resume=True)

    def edit_the_config(self):
        self.lr, self.length = self.rng.choice([0.01, 0.005]), self.rng.choice([12, 18, 24])

    def change_the_batch(self):
        self.batch = 6 - self.batch

    def resume_by_name(self, is_earlier):
        paths = self.on_disk().items()
        fitting = [(s, p) for s, p in paths if s.kind != 'best' and is_earlier(p)]
        if fitting:
            save, path = self.rng.choice(fitting)
            self.start(save, resume_from=path)

    def roll_back(self):
        self.resume_by_name(lambda path: 'earlier' not in path.parts)

    def take_back(self):
        self.resume_by_name(lambda path: 'earlier' in path.parts)

    def branch(self):
        """Resume another work dir's file into this one."""
        parent, witness = self.top / f'parent{len(self.saves)}', Witness(self, [], 10**9)
        with mock.patch('os.replace', witness.watch(os.replace)):
            leg(parent, witness, stop_after(2), **self.settings())
        (save,) = witness.written
        save.kind = 'parent'
        self.start(save, resume_from=(parent / 'last_checkpoint').read_text())

    def move(self):
        if self.work_dir.exists():
            new = self.top / f'moved{len(self.story)}/run'
            self.work_dir, self.is_fragile = Path(shutil.move(self.work_dir, new)), True

    def copy(self):
        """Work on in a copy. The original must not change."""
        if self.work_dir.exists() and not self.saving['out_dir']:
            self.original = {path: digest(path) for path in self.work_dir.rglob('*.pth')}
            new = self.top / f'copy{len(self.story)}/run'
            self.work_dir, self.is_fragile = shutil.copytree(self.work_dir, new), True

    def damage(self):
        tip = self.tip(self.line)
        newest = self.on_disk().get(tip)
        paths = [newest] if newest and 'earlier' not in newest.parts else []
        if not self.is_fragile:  # the notes and the pointer each stand in for the other
            paths += filter(
                Path.exists, [self.work_dir / '.run.json', self.work_dir / 'last_checkpoint']
            )
        if paths:
            path = self.rng.choice(paths)
            content, middle = path.read_bytes(), path.stat().st_size // 2
            ruins = [b'', content[:middle], bytes(len(content)), b'\x80' + content[1:middle]]
            path.write_bytes(self.rng.choice(ruins))
            self.story[-1] += f' {path.name}'
            self.is_fragile |= path != newest
            self.damaged |= {tip} if path == newest else set()

    def step(self):
        acts = [self.resume] * 4 + [self.restart, self.edit_the_config] * 2
        acts += [self.change_the_batch, self.roll_back, self.take_back] * 2
        act = self.rng.choice([*acts, self.branch, self.move, self.copy, self.damage, self.damage])
        self.story.append((act := act if self.saves else self.restart).__name__)
        self.counts[act.__name__] += 1
        act()
        kept = {save for save in self.saves if save.digest and save.kind != 'parent'}
        lost = kept - self.on_disk().keys() - self.may_vanish - self.damaged
        assert not lost, [(save.kind, save.iteration) for save in lost]
        found, wanted = self.would_resume(), self.tip(self.line)
        assert found is wanted, [save and (save.kind, save.iteration) for save in (found, wanted)]
        assert all(digest(path) == old for path, old in getattr(self, 'original', {}).items())


def trial(top, seed):
    """Return how often each thing was done."""
    user = User(Path(top), seed)
    try:
        for _ in range(STEPS):
            user.step()
    except Exception as error:
        raise AssertionError('\n'.join([f'seed {seed}: {user.saving}', *user.story])) from error
    return user.counts + collections.Counter(saves=len(user.saves))


if __name__ == '__main__':
    first, count = map(int, sys.argv[1:])
    total = collections.Counter()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as top:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    total += trial(top, seed) + collections.Counter(passed=1)
            except AssertionError as error:
                total['failed'] += 1
                print(error, repr(error.__cause__), sep='\n', flush=True)
        print(seed, dict(total), flush=True)
