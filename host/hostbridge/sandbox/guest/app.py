"""The guest's exports. Importing this module is the last thing that happens before the snapshot."""

import gc

from hostbridge_protocol import packets, values

from . import snapshot, system
from .interpreter import Interpreter
from .transport import GuestTransport

transport = GuestTransport()
interpreter = Interpreter(transport)


class WitWorld:
    def warm(self, folder: str) -> None:
        system.renew(folder)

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
    WitWorld().execute(packets.REHEARSAL.decode("latin-1"))
snapshot.use_exported_library()
snapshot.take_census("/0/census")
snapshot.fill_holes()
gc.freeze()
