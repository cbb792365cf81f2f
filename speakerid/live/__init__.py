"""Speaker identification on a live audio stream."""

from speakerid.live.listener import Event, Listener

__all__ = ["Event", "Listener"]
