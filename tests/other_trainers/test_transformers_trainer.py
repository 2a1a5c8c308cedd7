"""transformers' Trainer, with the optimizer and the schedule of docs/other_trainers.md."""

import math
import re

import pytest
import torch
from llm_projects import Texts, tiny_llm
from processes import ROOT

pytest.importorskip('accelerate')
transformers = pytest.importorskip('transformers')
PAGE = (ROOT / 'docs/other_trainers.md').read_text()
EXAMPLE = re.search(r'^## transformers.*?```py\n(.*?)^```', PAGE, re.DOTALL | re.MULTILINE)[1]
HELD = 'model.embed_tokens.weight'


class Record(transformers.TrainerCallback):
    def __init__(self):
        self.lr, self.held = [], []

    def on_step_begin(self, args, state, control, model, optimizer, **kwargs):
        self.lr.append(optimizer.param_groups[0]['lr'])
        self.held.append(torch.equal(model.get_parameter(HELD), tiny_llm().get_parameter(HELD)))


def train(folder, start=None):
    args = transformers.TrainingArguments(
        str(folder),
        max_steps=8,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
    )
    names = dict(model=tiny_llm(), args=args, dataset=[Texts()[i]['data'] for i in range(20)])
    exec(EXAMPLE.replace('=500', '=4').replace('=100', '=2'), names)
    names['trainer'].add_callback(record := Record())
    names['trainer'].train(resume_from_checkpoint=start)
    return names['trainer'], record


def test_it_holds_follows_the_schedule_and_resumes_exactly(tmp_path):
    whole, record = train(tmp_path)
    assert record.held == [True] * 5 + [False] * 3
    cosine = [1e-4 * (1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert record.lr == pytest.approx([0, 5e-5, *cosine])
    assert [e['learning_rate'] for e in whole.state.log_history[:8]] == pytest.approx(record.lr)
    for step in (3, 6):  # before and after the release
        resumed, rest = train(tmp_path / 'resumed', str(tmp_path / f'checkpoint-{step}'))
        assert (rest.lr, rest.held) == (record.lr[step:], record.held[step:])
        torch.testing.assert_close(
            resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0
        )
