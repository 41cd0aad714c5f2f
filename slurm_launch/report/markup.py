"""Build HTML in which a plain string is always text."""

from collections.abc import Iterable, Mapping
from html import escape

from slurm_launch.report.text import printable


class Markup(str):
    """Already HTML."""


def _attribute(keyword: str, value: object) -> str:
    name = keyword.rstrip("_").replace("_", "-")
    return f' {name}="{escape(printable(str(value)))}"'


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    """A keyword such as `class_` or `font_size` gives the attribute `class` or `font-size`."""
    opening = name + "".join(_attribute(keyword, value) for keyword, value in attributes.items())
    inside = "".join(
        child if isinstance(child, Markup) else escape(printable(child), quote=False) for child in children
    )
    return Markup(f"<{opening}>{inside}</{name}>")


def page(title: str, style: str, body: Iterable[str]) -> str:
    meta = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    head = tag("head", meta, tag("title", f"{title}: slurm-launch"), tag("style", Markup(style)))
    return f"<!doctype html>\n{tag('html', head, tag('body', *body), lang='en')}\n"


def box(x: float, y: float, width: float, height: float, colour: str, tip: str) -> Markup:
    """Colour and size are SVG attributes, because Jenkins' content policy blocks inline styles."""
    return tag("rect", tag("title", tip), x=round(x, 1), y=y, width=round(width, 1), height=height, fill=colour)


def label(x: float, y: float, text: str, anchor: str = "start", colour: str = "#1f2328") -> Markup:
    font = {"font_size": 12, "font_family": "sans-serif", "pointer_events": "none"}
    return tag("text", text, x=round(x, 1), y=y, text_anchor=anchor, fill=colour, **font)


def legend(colours: Mapping[str, str]) -> Markup:
    parts: list[str] = []
    for name, colour in colours.items():
        parts += [tag("svg", box(0, 0, 12, 12, colour, name), width=12, height=12), f" {name}\u2003"]
    return tag("p", *parts, class_="legend")
