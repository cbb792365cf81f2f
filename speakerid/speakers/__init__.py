"""Enrolled speakers: enrollment, recognition and database management."""

from speakerid.speakers.database import SpeakerDatabase

__all__ = ["SpeakerDatabase"]
