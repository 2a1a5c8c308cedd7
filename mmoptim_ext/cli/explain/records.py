"""The explanation as JSON data."""

from typing import Any

from ...grouping.plan import Entry
from ...grouping.summary import elements
from .diff import Changes
from .explanation import Explanation, Member, jsonable


def _values(member: Member, entry: Entry) -> dict[str, Any]:
    if entry.frozen:
        return dict(lr=None, weight_decay=None, options={})
    values = dict(lr=entry.lr, weight_decay=entry.weight_decay, options=member.options(entry))
    return jsonable(values)


def as_json(explanation: Explanation, tensors: list[tuple[Member, Entry]]) -> dict[str, Any]:
    numbers = explanation.group_numbers()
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
                'group': numbers.get(entry),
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
            for member, group in explanation.groups()
        ],
        'warnings': explanation.warnings,
        **({'notes': list(dict.fromkeys(explanation.notes))} if explanation.notes else {}),
    }


def differences_as_json(differences: dict[str, Changes]) -> list[dict[str, Any]]:
    return [{'name': name, 'changes': jsonable(changes)} for name, changes in differences.items()]
