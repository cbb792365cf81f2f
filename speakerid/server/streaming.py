"""The WebSocket route for live identification."""

from contextlib import suppress
from functools import partial

from anyio import to_thread
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from speakerid.errors import SpeakerIdError
from speakerid.server.options import ListenOptions, parse_options
from speakerid.server.responses import serialize_error

BYTES_PER_SAMPLE = 2

router = APIRouter()


@router.websocket("/listen")
async def stream_events(websocket: WebSocket) -> None:
    """Receive 16-bit PCM and send events. A text message ends the stream."""
    await websocket.accept()
    with suppress(WebSocketDisconnect):
        try:
            await _relay_messages(websocket, parse_options(ListenOptions, websocket))
        except SpeakerIdError as error:
            await websocket.send_json(serialize_error(error, websocket))
            await websocket.close(status.WS_1008_POLICY_VIOLATION)


async def _relay_messages(websocket: WebSocket, options: ListenOptions) -> None:
    """Feed each binary message to a `Listener` and send its events, until the stream ends."""
    database = websocket.app.state.database
    create_listener = partial(database.listen, options.rate, **options.to_keyword_arguments())
    listener = await to_thread.run_sync(create_listener)
    processed_bytes = 0
    while (message := await websocket.receive())["type"] == "websocket.receive":
        chunk = message.get("bytes")
        process_message = listener.close if chunk is None else partial(listener.feed, chunk)
        for event in await to_thread.run_sync(process_message):
            await websocket.send_json(event.to_dict())
        if chunk is None:
            return await websocket.close()
        processed_bytes += len(chunk)
        if options.progress:
            seconds = processed_bytes / BYTES_PER_SAMPLE / options.rate
            await websocket.send_json({"event": "progress", "time": round(seconds, 3)})
