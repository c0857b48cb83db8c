"""The baseline's kernel side: a stock Comm per request, with replies taken on the control channel."""

import asyncio

from comm import create_comm
from IPython import get_ipython

kernel = get_ipython().kernel
for kind in ("comm_msg", "comm_close"):
    kernel.control_handlers[kind] = getattr(kernel.comm_manager, kind)


async def host_request(type, payload):
    loop = asyncio.get_running_loop()
    reply = loop.create_future()
    comm = create_comm(target_name="host.request", primary=False)
    comm.on_msg(lambda message: loop.call_soon_threadsafe(reply.set_result, message["content"]["data"]["result"]))
    comm.open(data={"type": type, "payload": payload})
    try:
        return await reply
    finally:
        comm.close()
