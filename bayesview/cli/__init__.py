"""The `bayesview` command line, with one module for each subcommand.

Only the subcommand that runs is imported, so `bayesview --help` loads no numerical library.
"""

import atexit
import gc
import os
import sys
import warnings
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from platformdirs import user_cache_path
from typer.core import TyperGroup

# For each subcommand: its `module:function` in this package, and its line in `bayesview --help`.
COMMANDS = {
    "demo": ("demo:run_demo", "Compare five observers on simulated objects."),
    "inspect": ("inspection:inspect_landmarks", "Print what is read from a landmark file or directory."),
    "recognize": ("recognition:recognize", "Predict the stored object of each target view."),
    "parse-scenes": ("scenes:parse_scenes", "Find and segment the stored objects in cluttered images."),
    "study": ("study:run_study", "Run a study from its TOML file."),
    "figures": ("figures:draw_figures", "Redraw the figures of a directory of studies."),
}
_GC_ALLOCATION_COUNT = 100_000  # Between collections. Python's default is 700 or 2,000.


class _LazyGroup(TyperGroup):
    """A command group that holds placeholders, and imports a subcommand when it is invoked."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, remaining_args = super().resolve_command(ctx, args)
        if name in COMMANDS:
            command_app = typer.Typer(add_completion=False)
            command_app.command(name)(resolve_name(f"{__name__}.{COMMANDS[name][0]}"))
            command = typer.main.get_command(command_app)
        return name, command, remaining_args


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bayesview {version('bayesview')}")
        raise typer.Exit


def _handle_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that precede a subcommand. Their callbacks do the work."""


def _build_app() -> typer.Typer:
    """Return the application, with a placeholder for each of `COMMANDS`."""
    application = typer.Typer(
        cls=_LazyGroup,
        callback=_handle_global_options,
        help="Ideal observers for 3D object recognition from 2D views.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, (_, summary) in COMMANDS.items():
        application.command(name, help=summary)(lambda: None)
    return application


app = _build_app()


def main() -> None:
    """Run `app` with a persistent compilation cache, and report invalid input in one line on stderr."""
    _enable_compilation_cache()
    _tune_process()
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app()
    except (ValueError, ImportError) as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")


def _tune_process() -> None:
    """Change the settings of the whole process that the library leaves alone, for about a fifth less time."""
    # Imports and tracing create millions of long-lived objects, which every collection would scan again.
    gc.set_threshold(_GC_ALLOCATION_COUNT)
    atexit.register(gc.freeze)
    # Each thread waits for its own kernel, so passing that to another thread only costs time.
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0")


def _enable_compilation_cache() -> None:
    """Cache every compiled kernel, in the user's cache directory unless the environment names another.

    JAX reads the environment when a subcommand imports it, and worker processes inherit it.
    """
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        directory = user_cache_path("bayesview")
        try:
            # JAX executes what it finds there, so only the owner may write to it.
            directory.mkdir(0o700, parents=True, exist_ok=True)
            if hasattr(os, "geteuid") and directory.stat().st_uid != os.geteuid():
                return
            directory.chmod(0o700)
        except OSError:
            return  # Commands work without a cache.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("BAYESVIEW_KERNEL_CACHE_DIR", os.environ["JAX_COMPILATION_CACHE_DIR"])
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
