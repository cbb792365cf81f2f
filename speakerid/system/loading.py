"""Loading a system from a model file, a Kaldi DiagGmm or the package's assets."""

from functools import cache
from pathlib import Path

from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike
from speakerid.gmm import Mixture
from speakerid.system.system import System
lazy from speakerid.data.kaldi import is_diag_gmm, read_diag_gmm

PRETRAINED_MODEL_PATH = Path(__file__).parents[1] / "assets" / "pretrained.sid"


def load(path: PathLike | None = None, *, network: PathLike | None = None) -> System:
    """Read a model file or a Kaldi DiagGmm.

    Parameters
    ----------
    path
        By default, the pretrained model.
    network
        An ONNX network to fuse, as in `System.with_network`.
    """
    if network is not None:
        return load(path).with_network(network)
    if path is None:
        return _load_pretrained_model()
    if is_diag_gmm(path):
        return System.from_ubm(Mixture(*read_diag_gmm(path)))
    return _read_model_file(path)


@cache
def _load_pretrained_model() -> System:
    return _read_model_file(PRETRAINED_MODEL_PATH)


def _read_model_file(path: PathLike) -> System:
    """Deserialize the model at `path`. Raises `SpeakerIdError` if it is unreadable or invalid."""
    try:
        with Path(path).open("rb") as file:
            return System.read(file, path)
    except OSError as error:
        raise SpeakerIdError(f"{path}: cannot read: {error.strerror or error}") from None
