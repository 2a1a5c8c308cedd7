"""The explanation as JSON data."""

from typing import Any

from ..grouping.plan import Entry
from .diff import Difference
from .explanation import Explanation, Part, plain
from .words import elements


def _values(part: Part, entry: Entry) -> dict[str, Any]:
    if entry.frozen:
        return dict(lr=None, weight_decay=None, options={})
    return plain(dict(lr=entry.lr, weight_decay=entry.weight_decay, options=part.options(entry)))


def as_json(explanation: Explanation, tensors: list[tuple[Part, Entry]]) -> dict[str, Any]:
    groups = [(part, group) for part in explanation.parts for group in part.plan.groups()]
    index = {id(entry): i for i, (_, group) in enumerate(groups) for entry in group}
    return {
        'parameters': [
            {
                'name': entry.name,
                **_values(part, entry),
                'frozen': entry.frozen,
                'freeze_until': entry.freeze_until,
                'reasons': entry.reasons,
                'shape': list(entry.tensor.shape),
                'tied_to': entry.tensor.names[1:],
                'group': index.get(id(entry)),
            }
            for part, entry in tensors
        ],
        'groups': [
            {
                'name': group[0].group,
                'wrapper': part.name or None,
                'constructor': explanation.constructor,
                **_values(part, group[0]),
                'tensors': len(group),
                'elements': elements(group),
                'param_names': [entry.name for entry in group],
            }
            for part, group in groups
        ],
        'warnings': explanation.warnings,
        **({'notes': list(dict.fromkeys(explanation.notes))} if explanation.notes else {}),
    }


def differences_as_json(differences: list[Difference]) -> list[dict[str, Any]]:
    return [{'name': d.name, 'changes': plain(d.changes)} for d in differences]
