"""`bayesview inspect`: a summary and a drawing of what is read from a landmark file or directory."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from bayesview.cli.options import ExactNamesOption, MinLikelihoodOption, VariableOption, check_output_paths
from bayesview.data.names import escape_control_characters, format_names
from bayesview.data.views import UNTRACKED_LABEL, Views
from bayesview.io.atomic import write_atomically
from bayesview.io.landmarks import describe_omissions, read_landmarks
from bayesview.io.options import DimensionError, ReadOptions, Report

_MAX_DRAWN_VIEWS = 12
_DRAWING_SUFFIXES = (".png", ".pdf", ".svg")


def inspect_landmarks(
    path: Annotated[Path, typer.Argument(help="A landmark file, or a directory of them.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "--draw",
            "--plot",
            metavar="FILE",
            help="Draw a sample of the views to a PNG, PDF or SVG file.",
        ),
    ] = None,
    variable: VariableOption = None,
    min_likelihood: MinLikelihoodOption = None,
    exact_names: ExactNamesOption = False,
) -> None:
    """Print what is read from a landmark file or directory, and optionally draw it."""
    if output and output.suffix.lower() not in _DRAWING_SUFFIXES:
        raise ValueError(f"The output {output} must end in one of {', '.join(_DRAWING_SUFFIXES)}.")
    check_output_paths([path], output)
    try:
        views, reports = read_landmarks(path, ReadOptions(2, variable, min_likelihood, exact_names))
    except DimensionError:
        views, reports = read_landmarks(path, ReadOptions(3, variable, min_likelihood, exact_names))
    notes = [("note", sentence) for sentence in describe_omissions(reports, min_likelihood)]
    for name, value in [*_summarize_views(views, reports).items(), *notes]:
        print(f"{name + ':':12}{escape_control_characters(value)}")
    if output:
        _draw_views(views, output)


def _summarize_views(views: Views, reports: list[Report]) -> dict[str, str]:
    """Return the lines of the summary of `views`, by title."""
    format_counts = Counter(report.format_name for report in reports if report.format_name)
    is_missing = np.isnan(views.coords[..., 0])
    view_counts = Counter([] if views.labels is None else views.labels.tolist())
    untracked_count = view_counts.pop(UNTRACKED_LABEL, 0)
    objects = _format_count([f"{label} ({count:,})" for label, count in view_counts.items()])
    view_details = {"without a track": untracked_count, "without points": is_missing.all(1).sum()}
    worst_point = is_missing.sum(0).argmax()
    worst_clause = f", most of {views.points[worst_point]} ({is_missing[:, worst_point].mean():.1%})"
    return {
        "format": ", ".join(
            name + (f" ({count:,} files)" if len(reports) > 2 else "")
            for name, count in format_counts.items()
        ),
        "objects": objects if view_counts else "none named",
        "recordings": "none" if views.recordings is None else f"{len(set(views.recordings)):,}",
        "views": f"{len(views):,} in {views.shape[2]}D"
        + "".join(f", {count:,} {detail}" for detail, count in view_details.items() if count),
        "points": _format_count(list(views.points))
        if views.named
        else f"{len(views.points):,}, without names",
        "missing": f"{is_missing.mean():.1%} of points{worst_clause if is_missing.any() else ''}",
        "unit": views.unit or "unknown",
        "y axis": views.y_axis or "unknown",
    }


def _format_count(names: list[str]) -> str:
    return f"{len(names):,}: {format_names(names).removesuffix(f' ({len(names):,})' * (len(names) > 8))}"


def _draw_views(views: Views, path: Path) -> None:
    """Draw up to `_MAX_DRAWN_VIEWS` of `views`, spread over the record, to `path`."""
    from bayesview.plots.inspection import draw_view_sample  # Deferred, since Matplotlib is slow to import.

    rows = np.flatnonzero(~np.isnan(views.coords).all((1, 2)))
    if not len(rows):
        raise ValueError(f"No view has a point to draw in {path}.")
    sample = rows[np.unique(np.linspace(0, len(rows) - 1, _MAX_DRAWN_VIEWS).round().astype(int))]
    with write_atomically(path) as temporary_path:
        draw_view_sample(views[sample]).savefig(temporary_path, dpi=150)
