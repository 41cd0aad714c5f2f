"""Build HTML in which a plain string is always text."""

from html import escape

from slurm_launch.report.text import printable


class Markup(str):
    """Already HTML."""


def tag(name: str, /, *children: str, **attributes: object) -> Markup:
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"' for key, value in attributes.items()
    )
    body = "".join(child if isinstance(child, Markup) else escape(printable(child), False) for child in children)
    return Markup(f"<{name}{pairs}>{body}</{name}>")


def box(x: float, y: float, width: float, height: float, colour: str, tip: str) -> Markup:
    """Colour and size are SVG attributes, because Jenkins' content policy blocks inline styles."""
    return tag("rect", tag("title", tip), x=round(x, 1), y=y, width=round(width, 1), height=height, fill=colour)


def label(x: float, y: float, text: str, anchor: str = "start", colour: str = "#1f2328") -> Markup:
    font = {"font_size": 12, "font_family": "sans-serif", "pointer_events": "none"}
    return tag("text", text, x=round(x, 1), y=y, text_anchor=anchor, fill=colour, **font)


def legend(colours: dict[str, str]) -> Markup:
    keys = (
        (tag("svg", box(0, 0, 12, 12, colour, name), width=12, height=12), f" {name}\u2003")
        for name, colour in colours.items()
    )
    return tag("p", *(part for key in keys for part in key), class_="legend")
