"""Speaker diarization. `pipeline` runs the stages, and docs/diarization.md describes them."""
