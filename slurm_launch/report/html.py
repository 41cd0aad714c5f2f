"""report.html: one self-contained page."""

from html import escape
from pathlib import Path

from slurm_launch.report.text import summary_text
from slurm_launch.report.verdict import Verdict


def report_html(verdict: Verdict, directory: Path) -> str:
    """`directory` is where the page goes. Links to logs are relative to it."""
    return f'<!doctype html><meta charset="utf-8"><title>slurm-launch</title><pre>{escape(summary_text(verdict))}</pre>'
