"""Training a system from recordings."""

from speakerid.training.trainer import train

__all__ = ["train"]
