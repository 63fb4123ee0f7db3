"""Limits on the size of input files. Readers check each before they allocate memory."""

MAX_BYTES = 8 * 2**30
MAX_POINTS = 250_000_000
MAX_FILES = 2_000_000
MAX_NAME_LENGTH = 500
MAX_TITLE_LINES = 50  # Lines above the header of a table.
MAX_COMPRESSION_RATIO = 200  # Measured coordinates compress about 2:1, and mostly missing ones 50:1.
MAX_PADDING_RATIO = 100  # Allocated array entries for each entry that is present in the file.


def check_byte_count(byte_count: int) -> None:
    """Raise ValueError if `byte_count`, the size of a file or directory, exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"its size is {byte_count:,} bytes, and the limit is {MAX_BYTES // 2**30} GiB. Split it."
        )


def check_unpacked(uncompressed_size: int, compressed_size: int) -> None:
    """Raise ValueError if `uncompressed_size`, or its ratio to `compressed_size`, exceeds its limit."""
    check_byte_count(uncompressed_size)
    if uncompressed_size > max(2**28, MAX_COMPRESSION_RATIO * compressed_size):
        raise ValueError(
            f"it would decompress to {uncompressed_size:,} bytes, over the limit of {MAX_COMPRESSION_RATIO} "
            f"times its size of {compressed_size:,} bytes. Save it without compression."
        )


def check_cell_count(cell_count: int, present_count: int) -> None:
    """Raise ValueError if padding short rows to `cell_count` cells would far exceed `present_count`."""
    if cell_count > 10 * present_count + 10_000_000:
        raise ValueError(
            f"its rows are far shorter than its widest, and would be padded to {cell_count:,} cells."
        )


def check_point_count(view_count: int, point_count: int, present_count: int | None = None) -> None:
    """Raise ValueError if `view_count` * `point_count` is too large, or far exceeds `present_count`."""
    if present_count is not None and view_count * point_count > MAX_PADDING_RATIO * present_count + 10_000:
        raise ValueError(
            f"the views have too few points in common: {present_count:,} entries of {view_count:,} views by "
            f"{point_count:,} points are present, under the limit of 1 in {MAX_PADDING_RATIO}. "
            "A point must have the same name in all views."
        )
    if view_count * point_count > MAX_POINTS:
        raise ValueError(
            f"{view_count:,} views of {point_count:,} points are over the limit of {MAX_POINTS:,} in total."
        )
