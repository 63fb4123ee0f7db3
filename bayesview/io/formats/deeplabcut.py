"""Reader for DeepLabCut: a wide table with header rows for scorers, individuals, body parts and axes."""

import re
from dataclasses import replace

import numpy as np

from bayesview.backend.types import FloatArray
from bayesview.data.name_columns import join_names, pool_point_lists
from bayesview.data.names import argsort_naturally
from bayesview.data.tracks import build_tracked_views
from bayesview.data.views import Views
from bayesview.io.formats import wide_table
from bayesview.io.options import ReadOptions
from bayesview.io.table_parser import Table

_SCENE_INDIVIDUAL = "single"  # The pseudo-individual for scene points, such as the corners of a cage.
_AXIS = re.compile(r"(?P<axis>[xyz]|likelihood)(?P<rank>\d*)")  # With num_outputs > 1, x2 follows x.

_Detection = tuple[str, str]  # An individual, and a rank. Each is "" if the file has only one.
_Layouts = dict[tuple[_Detection, str], wide_table.ColumnLayout]  # By detection and scorer.


def matches_header(table: Table) -> bool:
    """Return whether the header of `table` is the last header row of a DeepLabCut file."""
    return "coords" in table.column_names and "x" in table.column_names


def read_table(table: Table, options: ReadOptions) -> Views:
    """Read one view per frame of each individual in `table`, sorted by individual and frame."""
    layouts, point_names = _pool_layouts(_build_layouts(table, options), options)
    # An image's path may be split over any number of columns, of which only the first has a title.
    start = end = table.column_names.index("coords")
    while table.column_names[end + 1 : end + 2] == [""]:
        end += 1
    key_columns = {"frame": start} | {f"column {index + 1}": index for index in range(start + 1, end + 1)}
    columns, coords = wide_table.read_points(table, key_columns, list(layouts.values()), point_names, options)
    if "frame" not in columns.keys:
        raise ValueError(f"column {start + 1} must name each row's frame or image, but is empty.")
    columns.check_complete("frame")
    wide_table.check_unique_views(columns)
    ids = join_names(*(column.expand() for column in columns.keys.values()))
    order = argsort_naturally(ids)
    detections, coords = _merge_scorers(list(layouts), coords)
    ids, coords = ids[order], coords[:, order].reshape(-1, *coords.shape[2:])
    videos = np.array([name.replace("\\", "/").rpartition("/")[0] for name in ids], dtype=object)
    tracks = np.repeat(np.array([individual for individual, _ in detections], dtype=object), len(ids))
    views = build_tracked_views(
        coords,
        point_names,
        options.report.local_labels,
        np.tile(ids, len(detections)),
        tracks,
        np.tile(videos, len(detections)),
    )
    # Images that are not in a video's directory may each show another animal.
    is_video = videos.all() or all(name.isdecimal() for name in ids)
    return views if is_video else replace(views, recordings=None)


def _build_layouts(table: Table, options: ReadOptions) -> _Layouts:
    """Map each detection and scorer that `options` selects to its column layout."""
    title_column = table.column_names.index("coords")
    header_rows = {row[title_column].lower(): row for row in table.header_rows if len(row) > title_column}
    if "bodyparts" not in header_rows:
        raise ValueError("a DeepLabCut header requires a row 'bodyparts' above the row 'coords'.")

    def get_header_cell(row_name: str, column: int) -> str:
        cells = header_rows.get(row_name, [])
        if cells and row_name != "scorer" and not any(cells[column : column + 1]):
            raise ValueError(f"the header row '{row_name}' is empty in column {column + 1}.")
        return "".join(cells[column : column + 1])

    groups: dict[tuple[_Detection, str], list[wide_table.CoordinateColumn]] = {}
    scorer = ""
    for column, name in enumerate(table.column_names):
        if match := _AXIS.fullmatch(name):
            # pandas renames a repeated title to "name.1" if it reads the file with one header row.
            scorer = re.sub(r"\.\d+$", "", get_header_cell("scorer", column)).lower() or scorer
            groups.setdefault(((get_header_cell("individuals", column), match["rank"]), scorer), []).append(
                wide_table.CoordinateColumn(column, get_header_cell("bodyparts", column), match["axis"])
            )
    individuals = list(dict.fromkeys(individual for (individual, _), _ in groups))
    scorers = {scorer for _, scorer in groups}
    if len(scorers) > 1 and options.variable and options.variable.lower() in scorers:
        groups = {key: columns for key, columns in groups.items() if key[1] == options.variable.lower()}
        options = replace(options, variable=None)
    if options.variable is not None and "" not in individuals:
        individuals = [options.select_variable(individuals)]
    else:
        individuals = [name for name in individuals if name.lower() != _SCENE_INDIVIDUAL] or individuals
    selected = [key for key in groups if key[0][0] in individuals]
    order = argsort_naturally([individual for (individual, _), _ in selected])
    return {selected[index]: wide_table.build_layout(groups[selected[index]], options) for index in order}


def _pool_layouts(layouts: _Layouts, options: ReadOptions) -> tuple[_Layouts, list[str]]:
    """Return `layouts` with one spelling for each point, and the names of all points."""
    points = pool_point_lists(list(layouts.values()), options.exact_names)
    spellings = iter(points.expand())
    renamed = {key: {next(spellings): axes for axes in layout.values()} for key, layout in layouts.items()}
    return renamed, list(dict.fromkeys(points.expand()))


def _merge_scorers(
    keys: list[tuple[_Detection, str]], coords: FloatArray
) -> tuple[list[_Detection], FloatArray]:
    """Merge the entries of `coords` whose `keys` differ only in the scorer, unless their points conflict."""
    first_indices: dict[_Detection, int] = {}
    for index, (detection, scorer) in enumerate(keys):
        if (first := first_indices.setdefault(detection, index)) != index:
            if (np.abs(coords[first] - coords[index]) > 0).any():
                raise ValueError(
                    "two scorers place the same point differently. "
                    f'Choose with variable="{keys[first][1]}" or variable="{scorer}".'
                )
            coords[first] = np.fmax(coords[first], coords[index])
    return list(first_indices), coords[list(first_indices.values())]
