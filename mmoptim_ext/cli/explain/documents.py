"""The explanation as JSON, and as one HTML page that loads nothing else."""

import base64
import io
from importlib import resources
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ...grouping import summary
from ...grouping.plan import Entry
from . import phrases
from .explanation import Explanation, Member, jsonable
from .plot import save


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
                'elements': summary.elements(group),
                'param_names': [entry.name for entry in group],
            }
            for member, group in explanation.groups()
        ],
        'warnings': explanation.warnings,
        **({'notes': list(dict.fromkeys(explanation.notes))} if explanation.notes else {}),
    }


def as_html(explanation: Explanation, figure: Figure) -> str:
    svg = io.BytesIO()
    save(figure, svg, format='svg', metadata={'Date': None})
    text = resources.files(__package__).joinpath('page.html').read_text(encoding='utf-8')
    # With autoescape, a name from a config or a model can never become markup.
    template = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)
    plots = base64.b64encode(svg.getvalue()).decode()
    return template.render(explanation=explanation, plots=plots, phrases=phrases, summary=summary)
