"""An HTTP and WebSocket API and a web page for a speaker database (the ``server`` extra)."""
