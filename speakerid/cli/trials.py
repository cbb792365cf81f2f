"""The ``trials`` command, which makes an evaluation protocol from labelled recordings."""

from pathlib import Path
from typing import Annotated

import typer

from speakerid.cli.options import Data, Seed, declare_option
from speakerid.files import check_output
lazy from speakerid.data.split import SPLIT_FILE_NAMES, split_trials


def create_trials(
    data: Data,
    out: Annotated[Path, declare_option("DIR", "The output directory.")],
    seed: Seed = 0,
    max_trials: Annotated[
        int,
        typer.Option(
            min=10, metavar="N", help="The maximum trial count; a larger set is subsampled."
        ),
    ] = 1_000_000,
    same_sex: Annotated[
        bool, typer.Option("--same-sex", help="Keep only same-sex nontarget trials.")
    ] = False,
) -> None:
    """Split labelled recordings into an enrollment set, a test set and trials.

    They are written as enroll.csv, test.csv and trials.txt.
    """
    for name in SPLIT_FILE_NAMES:
        check_output(out / name, [data])
    split = split_trials(data, seed=seed, max_trials=max_trials, same_sex=same_sex)
    split.write(out)
    assert split.trials.labels is not None
    session_note = " across sessions" if split.cross_session else ""
    sex_note = "; impostors have the speaker's sex" if same_sex else ""
    print(
        f"{len(split.trials.models):,} speakers enrolled from {len(split.enroll):,} recordings; "
        f"{len(split.test):,} test utterances; {len(split.trials):,} trials, "
        f"{split.trials.labels.sum():,} of them targets{session_note}{sex_note}"
    )
    print(*(out / name for name in SPLIT_FILE_NAMES), sep="\n")
