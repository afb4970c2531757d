"""The pieces of an HTML page that loads nothing and runs nothing."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

import matplotlib
from matplotlib.figure import Figure

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1180px; margin: auto; padding: 1em }
h1 { font-size: 1.4em } h2 { font-size: 1.1em; margin: 1.6em 0 .3em } p { color: #666; margin: .2em 0 }
h1, h2 { overflow-wrap: anywhere } pre, div { overflow-x: auto }
img { width: 100%; min-width: 760px } td:nth-child(4):last-child { min-width: 24em }
table { border-collapse: collapse; width: 100%; font-size: .9em; margin-bottom: 1em }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; border-bottom: 1px solid #ddd }
td:not(:last-child):not(:first-child), th { white-space: nowrap }
</style>"""


def head(title: str) -> str:
    return f"{_HEAD}<title>{html.escape(title)}</title><h1>{html.escape(title)}</h1>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<div><table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table></div>"


def picture(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return f'<div><img alt="{description}" src="data:image/svg+xml;base64,{encoded}"></div>'
