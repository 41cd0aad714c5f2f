"""The grid of tests by ranks. Its size follows the runs of ranks that agree, not the number of ranks."""

from collections.abc import Callable, Sequence

from slurm_launch.core.names import from_spans, name_ranks, plural
from slurm_launch.core.outcome import Status
from slurm_launch.report.markup import Markup, box, label, tag
from slurm_launch.report.text import note_on, status_word
from slurm_launch.results.verdict import Result
from slurm_launch.rundir.events import Blame

COLOURS = {
    "failed": "#cf222e",
    "error": "#82071e",
    "stuck": "#e8a317",
    "flaky": "#bf8700",
    "passed": "#2da44e",
    "skipped": "#8c959f",
    "xfailed": "#a475f9",
    "xpassed": "#54aeff",
    "not_run": "#d0d7de",
}
_WIDTH, _HEIGHT = 320, 18
_CELL_PER_RANK = 16  # Up to this many ranks.
LogLink = Callable[[Result, int], str]


def _strip(result: Result, log_link: LogLink) -> Markup:
    hosts = result.hosts
    unit = min(40.0, _WIDTH / len(hosts))
    cells = []
    cell_per_rank = len(hosts) <= _CELL_PER_RANK
    # The rarest state is drawn last, and never thinner than can be seen.
    for state, spans in sorted(result.judged.ranks.items(), key=lambda pair: -len(from_spans(pair[1]))):
        colour = COLOURS.get(state, COLOURS["not_run"])
        runs = [from_spans(span) for span in spans.split(",")]
        if cell_per_rank:
            runs = [[rank] for rank in from_spans(spans)]
        for ranks in runs:
            x, width = ranks[0] * unit, max(3.0, len(ranks) * unit - 1)
            cell = box(min(x, _WIDTH - 3), 0, width, _HEIGHT, colour, f"{name_ranks(ranks, hosts)}: {state}")
            cells.append(tag("a", cell, href=log_link(result, ranks[0])))
            if cell_per_rank:
                cells.append(label(x + width / 2, 13, str(ranks[0]), "middle", "#fff"))
    return tag("svg", *cells, width=_WIDTH, height=_HEIGHT)


def is_plain(result: Result) -> bool:
    """Whether there is nothing to say of a test but its status and its time."""
    judged = result.judged
    return not (judged.status.red or judged.waive or judged.findings or len(judged.ranks) > 1 or result.other_tries)


def _ranks_cell(result: Result, log_link: LogLink) -> str:
    if not (result.hosts and result.judged.ranks):
        return ""
    if not is_plain(result):
        return _strip(result, log_link)
    return tag("a", plural(len(result.hosts), "rank"), href=log_link(result, 0))


def _row(result: Result, anchor: str, log_link: LogLink) -> Markup:
    judged, word = result.judged, status_word(result)
    ink = "#1f2328" if judged.status is Status.NOT_RUN else "#fff"
    name = [tag("a", judged.test, href=f"#{anchor}") if anchor else judged.test]
    notes = [note_on(result)]
    reasons = dict.fromkeys(other.reason for _, other in result.other_tries if other.blame is not Blame.TEST)
    notes += [f"it ran again: {reason}" for reason in reasons]
    name += [tag("div", tag("small", note)) for note in notes if note]
    return tag(
        "tr",
        tag("td", tag("font", word.replace("_", " "), color=ink), bgcolor=COLOURS[word]),
        tag("td", *name),
        tag("td", _ranks_cell(result, log_link)),
        tag("td", f"{judged.duration:.2f}s" if judged.step else ""),
    )


def grid_html(results: Sequence[Result], anchors: dict[str, str], log_link: LogLink) -> Markup:
    head = tag("tr", *(tag("th", title, align="left") for title in ("result", "test", "ranks", "time")))
    rows = (_row(result, anchors.get(result.judged.test, ""), log_link) for result in results)
    return tag("table", head, *rows, cellpadding=4, class_="grid")
