"""The explanation as one HTML file that loads nothing else. page.html is its template."""

import base64
import io
from importlib import resources

import jinja2
from matplotlib.figure import Figure

from ...grouping import summary
from . import phrases
from .explanation import Explanation
from .fold import fold
from .plot import save


def render(explanation: Explanation, figure: Figure) -> str:
    svg = io.BytesIO()
    save(figure, svg, format='svg', metadata={'Date': None})
    text = resources.files(__package__).joinpath('page.html').read_text(encoding='utf-8')
    # With autoescape, a name from a config or a model can never become markup.
    template = jinja2.Template(text, autoescape=True, undefined=jinja2.StrictUndefined)
    plots = base64.b64encode(svg.getvalue()).decode()
    template.globals.update(phrases=phrases, summary=summary, fold=fold)
    return template.render(explanation=explanation, plots=plots)
