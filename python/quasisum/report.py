"""A run as a self-contained HTML page, with no script and no external resource."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quasisum import plot
from quasisum._utils.formatting import MAX_DISPLAYED_EXPERTS, format_cell
from quasisum._utils.imports import import_optional
from quasisum._utils.validation import FloatArray
from quasisum.generators import Generator
from quasisum.results import Certificate

__all__ = ["page"]

_MAX_VISIBLE_ROWS = 2 + MAX_DISPLAYED_EXPERTS  # Further table rows are collapsed.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 .3rem }
p { color: #555; margin: .3rem 0 .6rem } svg { width: 100%; height: auto }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1.2rem }
dt { color: #555 } dd { margin: 0; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; table-layout: fixed;
  font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid #e4e4e4;
  overflow-wrap: anywhere }
th:first-child, td:first-child { text-align: left; width: 34% }
summary { cursor: pointer; padding: .5rem; color: #1a5fb4 }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def page(
    title: str,
    *,
    facts: Mapping[str, str],
    table: Sequence[Sequence[object]],
    experts: Sequence[str],
    weights: FloatArray,
    losses: FloatArray,
    expert_losses: FloatArray,
    times: ArrayLike | None = None,
    generator: Generator | str = "sum",
    certificate: Certificate | None = None,
) -> str:
    """Return the HTML of the page. All names are escaped, in the figures too.

    Args:
        title, facts: The heading, and the lines under it.
        table: Rows of cells, the first being the header.
        experts: The experts' names.
        weights, expert_losses: Rows × experts, in order of time.
        losses: The combination's loss in each row.
        times: Each row's time. The weights of rows that share one are averaged.
        generator, certificate: As for `quasisum.plot.regret`.
    """
    caption = "The weights that each round used."
    if times is not None:
        start_indices = np.unique(times, return_index=True)[1]
        if len(start_indices) < len(weights):
            valid_counts = np.add.reduceat(~np.isnan(weights), start_indices, dtype=float)
            weights = np.add.reduceat(np.nan_to_num(weights), start_indices) / np.maximum(
                valid_counts, 1
            )
            caption = "The weights at each time, averaged over its series and horizons."
    parts = [
        f"<h1>{_escape_text(title)}</h1>\n<dl>",
        *(
            f"<dt>{_escape_text(name)}</dt><dd>{_escape_text(fact)}</dd>"
            for name, fact in facts.items()
        ),
        "</dl>\n<h2>Losses</h2>",
        "<p>Lower is better. An expert is compared on the rounds in which it gave a forecast.</p>",
        _format_table(table[0], table[1 : 1 + _MAX_VISIBLE_ROWS]),
    ]
    if hidden_rows := table[1 + _MAX_VISIBLE_ROWS :]:
        hidden_table = _format_table(table[0], hidden_rows)
        label = f"{len(hidden_rows):,} more experts"
        parts.append(f"<details><summary>{label}</summary>{hidden_table}</details>")
    parts.append(
        _render_figure("Weights", caption, lambda ax: plot.weights(weights, experts, ax=ax))
    )
    if not np.isnan(losses).all():
        parts += [
            _render_figure(
                "Regret",
                "The combination's total loss, less that of the best single expert so far. "
                "Below zero, it is ahead of them all.",
                lambda ax: plot.regret(
                    losses, expert_losses, certificate=certificate, generator=generator, ax=ax
                ),
            ),
            _render_figure(
                "Spread of losses",
                "The combination's loss in each round.",
                lambda ax: plot.loss_histogram(losses, ax=ax),
            ),
        ]
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        f"<title>{_escape_text(title)} – quasisum</title>\n<style>{_STYLE}</style>\n</head>\n"
        f"<body>\n{body}\n</body>\n</html>\n"
    )


def _escape_text(value: object) -> str:
    """Return `value` as text with its control characters and its HTML markup escaped."""
    return escape(format_cell(value))


def _format_table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    def format_row(values: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_escape_text(value)}</{tag}>' for value in values)}</tr>"

    body = (format_row(row, "td") for row in rows)
    return "\n".join(["<table>", format_row(header, "th"), *body, "</table>"])


def _render_figure(heading: str, caption: str, draw: Callable[[Any], object]) -> str:
    matplotlib = import_optional("matplotlib", extra="plot")
    figure = import_optional("matplotlib.figure", extra="plot").Figure(
        (9, 3.6), layout="constrained"
    )
    svg = io.StringIO()
    style = {"svg.fonttype": "none", "svg.hashsalt": heading}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        # The browser draws the text, so a glyph that matplotlib's font lacks does not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(figure.subplots())
        empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=empty_metadata)
    # Inline SVG needs no prolog or namespaces, and its group ids would repeat across figures.
    markup = re.sub(
        r"^.*?<svg [^>]*(viewBox=\"[^\"]*\")[^>]*>", r"<svg \1>", svg.getvalue(), flags=re.S
    )
    markup = re.sub(r'<g id="[^"]*"', "<g", markup)
    return f"<h2>{heading}</h2>\n<p>{caption}</p>\n{markup}"
