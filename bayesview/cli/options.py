"""Options and output-path validation that several subcommands share."""

from itertools import permutations
from pathlib import Path
from typing import Annotated

import typer

from bayesview.io.atomic import check_writable
from bayesview.io.discovery import is_landmark_name
from bayesview.io.images import IMAGE_SUFFIXES, contains_images

WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", help="Start a local Dask cluster with this many workers.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Connect to this Dask scheduler.")
]
VariableOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The array, individual or sheet to read from an ambiguous file."),
]
MinLikelihoodOption = Annotated[
    float | None,
    typer.Option(
        metavar="P", help="Points with a lower score are missing. Default: 0.6 for likelihoods, else 0."
    ),
]
ExactNamesOption = Annotated[
    bool,
    typer.Option("--exact-names", help="Treat similar spellings, such as Vole and vole, as distinct names."),
]


def check_output_paths(input_paths: list[Path], *output_paths: Path | None) -> None:
    """Raise an error unless each of `output_paths` is distinct, writable, and not read from `input_paths`."""
    paths = [path for path in output_paths if path]
    for path, other_path in permutations(paths, 2):
        if path.resolve().is_relative_to(other_path.resolve()):
            raise ValueError(f"{other_path} is the path of two outputs.")
    for path in paths:
        if path.is_dir():
            raise ValueError(f"The output {path} is a directory. Pass a file path.")
        if any(_is_read_from(input_path, path) for input_path in input_paths):
            verb = "is" if path.exists() else "would become"
            raise ValueError(f"The output {path} {verb} one of the input files. Choose another path.")
        check_writable(path)


def _is_read_from(input_path: Path, path: Path) -> bool:
    """Return whether `path` is `input_path`, or would be read as part of that directory."""
    if not input_path.is_dir():
        return path.exists() and path.samefile(input_path)
    if not path.resolve().is_relative_to(input_path.resolve()):
        return False
    if contains_images(input_path):
        return path.suffix.lower() in (*IMAGE_SUFFIXES, ".npz")
    return is_landmark_name(path.name)
