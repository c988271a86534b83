"""Write formulas as MathML, which browsers draw themselves. MathJax would need a network."""

import re

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util.logging import getLogger
from sphinx.writers.html5 import HTML5Translator

# The converter writes "log" as it writes a variable, with no space on either side.
FUNCTION = re.compile(r"<m[io]>([A-Za-z]{2,})</m[io]>(?=((?:<mrow>)?<mo[^>]*>&#x00028;)?)")


def spaced(function: re.Match[str]) -> str:
    """As in TeX: a thin space before the name, and one after it unless a bracket follows."""
    name, bracket = function.groups()
    return f'<mo lspace="0.167em" rspace="{0 if bracket else 0.167}em">{name}</mo>'


def write(translator: HTML5Translator, node: nodes.Element) -> None:
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    mathml = convert(node.astext(), display=display)
    # The converter passes a command that it does not know through, as text.
    for command in re.findall(r"\\[A-Za-z]+", mathml):
        getLogger(__name__).warning(f"latex2mathml does not know {command}", location=node)
    mathml = FUNCTION.sub(spaced, mathml)
    # A browser puts no space around an operator that has only <mtext> beside it.
    mathml = re.sub(r"<mtext>(.*?)</mtext>", r'<mi mathvariant="normal">\1</mi>', mathml)
    translator.body.append(mathml)
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write, None), (write, None))
