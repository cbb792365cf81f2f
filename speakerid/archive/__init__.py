"""An index of the speakers in an archive of recordings, which is searched without the audio."""

from speakerid.archive.index import ArchiveIndex, ArchiveSpeaker
from speakerid.archive.update import IndexUpdate

__all__ = ["ArchiveIndex", "ArchiveSpeaker", "IndexUpdate"]
