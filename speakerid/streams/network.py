"""An external speaker embedding network: an ONNX file that sherpa-onnx runs."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import soxr
lazy import huggingface_hub
lazy import sherpa_onnx

from speakerid.errors import SpeakerIdError, require
from speakerid.files import PathLike
from speakerid.streams.base import l2_normalize
lazy from speakerid.streams.onnx_file import prepare_onnx_model

MAX_BYTES = 900 << 20  # A database stores its model in one SQLite value, of at most 1 GB.
MIN_SIGNATURE_COSINE = 0.999  # Exports of the same weights differ only by rounding.
TEST_SIGNAL_RATE = 16_000

_session_lock = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """The contents of an ONNX file. sherpa-onnx is imported only when `embed` is first called."""

    data: bytes

    @classmethod
    def open(cls, source: PathLike) -> Self:
        """Read a file or download ``hf://OWNER/REPO/FILE``, and run the network once.

        Raises
        ------
        SpeakerIdError
            If the file is unavailable, or with the code ``bad-network`` if it is unusable.
        """
        name = os.fspath(source)
        path = _download_from_hub(name) if name.startswith("hf://") else Path(name)
        try:
            with path.open("rb") as file:
                network = cls(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise SpeakerIdError(f"{name}: cannot read: {error.strerror or error}") from None
        try:
            _ = network.signature
        except SpeakerIdError as error:
            raise SpeakerIdError(f"{name}: {error}", error.code) from None
        return network

    @cached_property
    def signature(self) -> np.ndarray:
        """The network's fingerprint: its L2-normalized embedding of a fixed test signal."""
        return l2_normalize(self.embed(_synthesize_test_signal(), TEST_SIGNAL_RATE))

    def has_signature(self, signature: np.ndarray) -> bool:
        """Return whether `signature` matches this network's, within `MIN_SIGNATURE_COSINE`."""
        if signature.shape != self.signature.shape:
            return False
        return bool(self.signature @ signature > MIN_SIGNATURE_COSINE)

    def embed(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return the float32 embedding of mono samples at `rate` Hz. Thread-safe."""
        extractor, network_rate = self._session
        if rate != network_rate:
            samples = soxr.resample(samples, rate, network_rate)
        stream = extractor.create_stream()
        stream.accept_waveform(network_rate, samples.data)  # Faster than passing the array.
        stream.input_finished()
        with _translate_network_errors():
            embedding = np.array(extractor.compute(stream), np.float32)
            require(
                len(embedding) == extractor.dim,
                f"its output has {len(embedding)} values; expected output_dim, {extractor.dim}",
            )
            require(
                np.isfinite(embedding).all() and embedding.any(),
                "its output is all zeros or has NaN or infinity; expected a finite, nonzero vector",
            )
        return embedding

    @cached_property
    def _session(self) -> tuple[Any, int]:
        """The sherpa-onnx extractor and its sample rate in Hz, created on first access."""
        with _session_lock:
            return _create_session(self.data)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Network, (self.data,)  # A session cannot be pickled.


@lru_cache(maxsize=2)  # Shared by copies of a model, and by the tasks on a Dask worker.
def _create_session(data: bytes) -> tuple[Any, int]:
    """Return the sherpa-onnx extractor and its sample rate."""
    with (
        _translate_import_errors(),
        _translate_network_errors(),
        tempfile.TemporaryDirectory() as directory,
    ):
        require(len(data) <= MAX_BYTES, f"it is larger than {MAX_BYTES >> 20} MB, the maximum size")
        prepared_data, rate = prepare_onnx_model(data)
        path = Path(directory, "network.onnx")  # sherpa-onnx reads only files.
        path.write_bytes(prepared_data)
        # A session without a thread pool also works in a forked child.
        config = sherpa_onnx.SpeakerEmbeddingExtractorConfig(str(path), num_threads=1)
        return sherpa_onnx.SpeakerEmbeddingExtractor(config), rate


def _download_from_hub(address: str) -> Path:
    """Download ``hf://OWNER/REPO/FILE`` from Hugging Face, and return the cached file's path."""
    with _translate_import_errors():
        parse_uri, download = huggingface_hub.parse_hf_uri, huggingface_hub.hf_hub_download
    try:
        uri = parse_uri(address)
        require(uri.path_in_repo, "the URI has no file path; expected hf://OWNER/REPO/FILE")
        return Path(download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # The client raises its own, HTTP and OS errors.
        cause = _format_on_one_line(error.__cause__ or error)
        raise SpeakerIdError(f"{address}: cannot download: {cause}") from None


def _synthesize_test_signal() -> np.ndarray:
    """Return a broadband harmonic signal with time-varying pitch and resonance frequency.

    It has exactly 400 frames, because exports of CAM++ differ on a partial pooling window.
    """
    time = np.arange(4 * TEST_SIGNAL_RATE)[:, None] / TEST_SIGNAL_RATE
    harmonics = np.arange(1, 54)
    cycles = 125 * time + 3 * np.sin(2 * np.pi * time)
    resonance = 12 + 9 * np.sin(2 * np.pi * 2.5 * time)
    amplitudes = 0.002 + 0.05 / (1 + (harmonics - resonance) ** 2)
    return (amplitudes * np.sin(2 * np.pi * harmonics * cycles)).sum(axis=1).astype(np.float32)


@contextmanager
def _translate_import_errors() -> Iterator[None]:
    """Convert an `ImportError` to a `SpeakerIdError` that names the optional dependencies."""
    try:
        yield
    except ImportError as error:
        message = (
            f"an ONNX embedding model requires the optional 'network' dependencies ({error}); "
            "in the project directory, run: pip install '.[network]'"
        )
        raise SpeakerIdError(message) from None


@contextmanager
def _translate_network_errors() -> Iterator[None]:
    """Convert validation and runtime errors to a `SpeakerIdError` with the code ``bad-network``."""
    try:
        yield
    except (SpeakerIdError, RuntimeError) as error:
        message = f"cannot be used as a speaker embedding model: {_format_on_one_line(error)}"
        raise SpeakerIdError(message, "bad-network") from None


def _format_on_one_line(error: BaseException) -> str:
    """Return the message of `error` with whitespace collapsed, truncated to 300 characters."""
    return " ".join(str(error).split())[:300]
