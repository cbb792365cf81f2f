"""Deserializing a model file of any released format version."""

from typing import IO, NamedTuple

import msgspec

from speakerid.calibration import CALIBRATIONS
from speakerid.diarization.settings import DiarizationSettings
from speakerid.errors import SpeakerIdError
from speakerid.files import PathLike
from speakerid.formats import archive, model_v1, model_v2
from speakerid.formats.model import ModelRecord
from speakerid.formats.records import from_record, restore_part
from speakerid.scoring.calibration import Calibration
from speakerid.scoring.fusion import Fusion
from speakerid.system.description import Training


class ModelContents(NamedTuple):
    """The deserialized contents of a model file, in the order of the fields of `System`."""

    fusion: Fusion
    calibration: Calibration | None
    training: Training | None
    credit: str
    diarization: DiarizationSettings


def read_model_contents(file: IO[bytes], name: PathLike) -> ModelContents:
    """Deserialize a model file. Raises `SpeakerIdError`, prefixed with `name`, if it is invalid."""
    version, tree = archive.read(file, name)
    try:
        if version == 1:
            tree = model_v1.translate(tree)
        if version <= 2:
            tree = model_v2.translate(tree)
        return _restore_contents(msgspec.convert(tree, ModelRecord))
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        cause = f"the model was altered or is of an incompatible version: {error!s:.200}"
        raise SpeakerIdError(f"{name}: {cause}") from None


def _restore_contents(record: ModelRecord) -> ModelContents:
    """Deserialize the parts of `record`, with default diarization settings if it has none."""
    fusion = Fusion.restore(record.fusion)
    calibration = restore_part(record.calibration, CALIBRATIONS) if record.calibration else None
    training = from_record(record.training, Training) if record.training else None
    diarization = DiarizationSettings()
    if record.diarization:
        diarization = from_record(record.diarization, DiarizationSettings)
    return ModelContents(fusion, calibration, training, record.credit, diarization)
