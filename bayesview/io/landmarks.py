"""Entry points that read landmarks from a file, a directory or a table in memory."""

import warnings
from collections import Counter
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from bayesview import validation
from bayesview.data.name_columns import check_label_spellings
from bayesview.data.views import Views
from bayesview.io import detection
from bayesview.io.directories import read_directory
from bayesview.io.options import DEFAULT_MIN_LIKELIHOOD, ReadOptions, Report

if TYPE_CHECKING:
    import xarray

LandmarkSource: TypeAlias = "str | PathLike[str] | pd.DataFrame | xarray.Dataset | xarray.DataArray"

_MAX_WARNING_SENTENCES = 10
_table_numbers = count(1)  # They make the recordings of different in-memory tables differ.


def read_views(
    path: LandmarkSource,
    *,
    variable: str | None = None,
    min_likelihood: float | None = None,
    exact_names: bool = False,
) -> Views:
    r"""Read 2D views from a file, a directory of files, a DataFrame or an xarray Dataset.

    Parameters
    ----------
    path : str, path-like, pandas.DataFrame or xarray.Dataset
        A long or wide table, as text or .xlsx; a file of DeepLabCut, SLEAP, NWB, OpenPose, COCO, movement,
        ImageJ, TPS, NTS, StereoMorph, ibug, NumPy or MATLAB; or a directory of those. The format is
        detected from the content.
    variable : str, optional
        What to read from a file that has several interpretations. If it is required, the error lists the
        valid values.
    min_likelihood : float, optional
        A point with a lower likelihood, confidence or score is missing. By default it is 0.6 for a
        likelihood, and other scores need only be positive. It does not apply to SLEAP's scores.
    exact_names : bool, default False
        Whether names that look like spellings of one name, such as Vole and vole, are distinct.

    Returns
    -------
    Views
        With `coords` of shape (views, points, 2), and NaN for a missing point.

    Raises
    ------
    ValueError
        If a file is damaged, ambiguous or too large. The message names the file and the cause.

    Warns
    -----
    UserWarning
        With the number of points that scores or placeholders mark as missing, and the files left out.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from bayesview import read_views
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "views.csv")
    ...     _ = path.write_text("object,view,point,x,y\ncup,front,rim,1,2\ncup,front,base,3,4\n")
    ...     read_views(path)
    Views(1 of cup; points rim, base; 0% missing)
    """
    return _read_and_warn(path, ReadOptions(2, variable, min_likelihood, exact_names))


def read_shapes(
    path: LandmarkSource,
    *,
    variable: str | None = None,
    min_likelihood: float | None = None,
    exact_names: bool = False,
) -> Views:
    """Read 3D shapes from a file, a directory of files, a DataFrame or an xarray Dataset.

    Parameters
    ----------
    path : str, path-like, pandas.DataFrame or xarray.Dataset
        As for `read_views`, with three coordinates; or a file of Landmark Editor, or of 3D Slicer, which
        is converted to LPS.
    variable, min_likelihood, exact_names
        As for `read_views`.

    Returns
    -------
    Views
        With `coords` of shape (shapes, points, 3). If the file has no labels, `labels` equals `ids`.

    Examples
    --------
    >>> import pandas as pd
    >>> from bayesview import read_shapes
    >>> read_shapes(pd.DataFrame({"object": "cup", "point": ["rim", "base"], "x": [1, 4], "y": 2, "z": 3}))
    Views(1 of cup; points rim, base; 0% missing)
    """
    shapes = _read_and_warn(path, ReadOptions(3, variable, min_likelihood, exact_names))
    return replace(shapes, labels=shapes.ids) if shapes.labels is None else shapes


def read_landmarks(source: LandmarkSource, options: ReadOptions) -> tuple[Views, list[Report]]:
    """Validate `options`, and return the views in `source` with a report on each file."""
    threshold = 0 if options.min_likelihood is None else options.min_likelihood
    if validation.validate_positive(threshold, "min_likelihood", allow_zero=True) > 1:
        raise ValueError(f"min_likelihood must be between 0 and 1, not {threshold!r}.")
    if isinstance(source, pd.DataFrame) or hasattr(source, "dims"):
        options = replace(options, path=Path(f"table {next(_table_numbers)}"))
        views, reports = detection.read_in_memory(source, options), [options.report]
    elif (options := replace(options, path=Path(source))).path.is_dir():
        views, reports = read_directory(options)
    else:
        views, reports = detection.read_file(options), [options.report]
    if views.labels is not None and not options.exact_names:
        with detection.add_path_to_errors(options.path):
            check_label_spellings(views.labels)
    return views, reports


def describe_omissions(reports: list[Report], min_likelihood: float | None) -> list[str]:
    """Return a sentence for each kind of point, detection or file that `reports` mention."""
    sentences = []
    if low_score_count := sum(report.low_score_count for report in reports):
        threshold = (
            f"{DEFAULT_MIN_LIKELIHOOD} (likelihoods only)" if min_likelihood is None else min_likelihood
        )
        sentences.append(
            f"Points dropped by min_likelihood={threshold} or a score of 0: {low_score_count:,}."
        )
    if placeholder_count := sum(report.placeholder_count for report in reports):
        sentences.append(f"Points dropped as placeholders, such as 0, -1 or 9999: {placeholder_count:,}.")
    counts = Counter(sentence for report in reports for sentence in report.omissions)
    return sentences + [text + f" ({total:,} files)" * (total > 1) for text, total in counts.items()]


def _read_and_warn(source: LandmarkSource, options: ReadOptions) -> Views:
    views, reports = read_landmarks(source, options)
    if sentences := describe_omissions(reports, options.min_likelihood):
        name = source if isinstance(source, str | PathLike) else type(source).__name__
        warnings.warn(f"{name}: {' '.join(sentences[:_MAX_WARNING_SENTENCES])}", stacklevel=3)
    return views
