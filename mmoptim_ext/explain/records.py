"""The explanation as JSON data."""

from typing import Any

from ..grouping.plan import Entry
from ..grouping.summary import elements
from .diff import Difference
from .explanation import Explanation, Member, plain


def _values(member: Member, entry: Entry) -> dict[str, Any]:
    if entry.frozen:
        return dict(lr=None, weight_decay=None, options={})
    return plain(dict(lr=entry.lr, weight_decay=entry.weight_decay, options=member.options(entry)))


def as_json(explanation: Explanation, tensors: list[tuple[Member, Entry]]) -> dict[str, Any]:
    groups = explanation.groups()
    index = {id(entry): i for i, (_, group) in enumerate(groups) for entry in group}
    return {
        'parameters': [
            {
                'name': entry.name,
                **_values(member, entry),
                'frozen': entry.frozen,
                'freeze_until': entry.freeze_until,
                'reasons': entry.reasons,
                'shape': list(entry.tensor.shape),
                'tied_to': entry.tensor.names[1:],
                'group': index.get(id(entry)),
            }
            for member, entry in tensors
        ],
        'groups': [
            {
                'name': group[0].group,
                'wrapper': member.name or None,
                'constructor': explanation.constructor,
                **_values(member, group[0]),
                'tensors': len(group),
                'elements': elements(group),
                'param_names': [entry.name for entry in group],
            }
            for member, group in groups
        ],
        'warnings': explanation.warnings,
        **({'notes': list(dict.fromkeys(explanation.notes))} if explanation.notes else {}),
    }


def differences_as_json(differences: list[Difference]) -> list[dict[str, Any]]:
    return [{'name': d.name, 'changes': plain(d.changes)} for d in differences]
