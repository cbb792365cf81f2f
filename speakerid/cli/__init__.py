"""The ``speakerid`` command. Each module parses options, calls the library and prints."""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

from speakerid.cache import delete_stale_stores
from speakerid.cli import (
    archive,
    corpus,
    evaluate,
    experiment,
    fit,
    listen,
    models,
    recognition,
    scoring,
    serve,
    speakers,
    timelines,
    trials,
)
from speakerid.cli.messages import MessageFormatter, format_error
from speakerid.errors import SpeakerIdError, SpeakerIdWarning
from speakerid.parallel import configure_batch_process

COMMANDS: dict[str, Callable[..., None]] = {  # In the order of --help.
    "enroll": recognition.enroll_speakers,
    "verify": recognition.verify_speaker,
    "identify": recognition.identify_speakers,
    "compare": recognition.compare_recordings,
    "diarize": timelines.diarize_recordings,
    "find": timelines.find_speaker,
    "index": archive.index_archive,
    "group": timelines.group_recordings,
    "listen": listen.identify_live_audio,
    "serve": serve.serve_database,
    "demo": models.run_synthetic_demo,
    "train": models.train_system,
    "trials": trials.create_trials,
    "score": scoring.score_trials,
    "evaluate": evaluate.evaluate_scores,
    "experiment": experiment.compare_systems,
    "calibrate": scoring.calibrate_system,
    "check": corpus.check_corpus,
    "info": models.describe_model,
    "features": corpus.extract_features,
    "export": models.export_ubm,
    "fit": fit.fit_mixture,
}


def build_command() -> Any:
    """Build and return Typer's root command group, with every command in `COMMANDS`."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)

    @app.callback()
    def handle_global_options(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, help="Show the version.")
        ] = False,
    ) -> None:
        """Speaker recognition with Gaussian mixtures.

        Exit status: 0 done or accepted, 1 rejected or unknown, 2 error.
        """

    for name, command in COMMANDS.items():
        app.command(name)(command)
    app.add_typer(speakers.app, name="speakers")
    return _hide_argument_types(typer.main.get_command(app))


def _hide_argument_types(command: Any) -> Any:
    """Prevent Typer from rendering an argument as ``DATA <list[Path]>`` in --help."""
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            parameter.display_type_rich = lambda ctx: None
    for subcommand in getattr(command, "commands", {}).values():
        _hide_argument_types(subcommand)
    return command


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"speakerid {version('speakerid')}")
        raise typer.Exit


def run() -> None:
    """Configure the process and call `main`. This is the console script's entry point."""
    configure_batch_process()
    delete_stale_stores()
    main()


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with 0 (done or accepted), 1 (rejected or unknown) or 2 (error)."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name need not be valid Unicode.
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("speakerid")
    handler = logging.StreamHandler()
    handler.setFormatter(MessageFormatter())
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("always", SpeakerIdWarning)
        warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
        try:
            build_command()(arguments, prog_name="speakerid")
        except (SpeakerIdError, OSError) as error:
            log.error("error: %s", format_error(error))
            sys.exit(2)
        except Exception:  # Python's default exit status, 1, would mean "rejected".
            log.exception("error: internal error in speakerid")
            sys.exit(2)
