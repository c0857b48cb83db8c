"""The guest's exports. Importing this module is the last thing that happens before the snapshot."""

import gc

from hostbridge_protocol import packets, values

from . import snapshot, system
from .interpreter import Interpreter
from .transport import GuestTransport

_REHEARSAL = packets.encode(
    packets.EXECUTE,
    packets.KEEP,
    *values.pack({"mode": "program", "inputs": {"n": [1.5, "a"]}, "code": "a = inputs['n']\n[len(a) + 1, a]"}),
).decode("latin-1")

transport = GuestTransport()
interpreter = Interpreter(transport)


class WitWorld:
    def warm(self, rehearse: bool) -> None:
        system.renew()
        if rehearse:
            # Most of a short Run is page faults, which this takes before the request arrives.
            self.execute(_REHEARSAL)
            interpreter.forget()

    def align(self, bytes_: int) -> None:
        system.align(bytes_)

    def execute(self, packet: str) -> str:
        _, _, text, buffers = packets.decode(packet.encode("latin-1"))
        del packet
        request = values.unpack(text, buffers)
        del text, buffers
        return packets.encode(packets.RETURNED, 0, *interpreter.execute(request)).decode("latin-1")


snapshot.export_library()
snapshot.import_common_modules()
system.adapt(transport)
for _ in range(20):  # enough for the bytecode to specialise, so that no Run pays for that
    WitWorld().execute(_REHEARSAL)
interpreter.forget()
snapshot.use_exported_library()
gc.collect()
gc.freeze()
