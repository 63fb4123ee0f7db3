"""`bayesview recognize`: classification of target views from files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bayesview.cli.options import ExactNamesOption, MinLikelihoodOption, VariableOption, check_output_paths
from bayesview.io.tables import format_csv, write_table
from bayesview.observers import from_files
from bayesview.observers.catalogue import IMAGE_SIMILARITIES, SIMILARITIES


def recognize(
    stored: Annotated[
        Path,
        typer.Argument(help="A landmark file, a directory of landmark files or images, or a saved observer."),
    ],
    targets: Annotated[Path, typer.Argument(help="A file or directory of the views to recognize.")],
    observer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"One of {', '.join(from_files.LEARNERS)}. Default: bayes; for images, kernel-ridge.",
        ),
    ] = None,
    similarity: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"A comma-separated list from {', '.join(SIMILARITIES)}. "
            f"For images: {', '.join(IMAGE_SIMILARITIES)}.",
        ),
    ] = None,
    noise: Annotated[
        float | None,
        typer.Option(metavar="SD", help="Standard deviation of a coordinate's noise. Default: estimated."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Save the table to this file.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the fitted observer, for reuse as STORED.")
    ] = None,
    group_by_recording: Annotated[
        bool,
        typer.Option("--group-by-recording", help="Give one row for each recording or track, not each view."),
    ] = False,
    variable: VariableOption = None,
    min_likelihood: MinLikelihoodOption = None,
    exact_names: ExactNamesOption = False,
) -> None:
    """Predict the stored object of each target view, with its probability."""
    check_output_paths([stored, targets], output, save)
    observer_options = from_files.Choices(observer, similarity, noise)
    fitted_observer, target_views = from_files.fit_and_read(
        stored,
        targets,
        observer_options,
        variable=variable,
        min_likelihood=min_likelihood,
        exact_names=exact_names,
    )
    if save:
        fitted_observer.save(save)
    tabulate = from_files.tabulate_recordings if group_by_recording else from_files.tabulate_predictions
    predictions = tabulate(fitted_observer, target_views)
    if output:
        write_table(predictions, output)
    else:
        print(format_csv(predictions), end="")
    if target_views.labels is not None and sys.stderr.isatty():
        is_correct = predictions["predicted"].astype(str) == predictions["object"]
        print(f"{is_correct.sum():,} of {len(is_correct):,} predictions match their labels.", file=sys.stderr)
