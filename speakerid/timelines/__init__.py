"""Timelines and transcripts, and their file formats."""
