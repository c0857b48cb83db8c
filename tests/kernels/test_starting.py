"""A kernel's start."""

import pytest

from hostbridge.kernels import kernel
from support import obedient


@pytest.mark.slow
async def test_a_kernel_starts_though_its_first_messages_are_missed(open_session, monkeypatch):
    hear = kernel.Kernel._on_iopub

    def deaf_to_the_start(self, message):
        if b"msg_id" in message.parent:
            hear(self, message)

    monkeypatch.setattr(kernel.Kernel, "_on_iopub", deaf_to_the_start)
    monkeypatch.setattr(kernel, "START_S", 10)
    session = await open_session(model=obedient(), kernel=False, agents={"runtime": "kernel"})
    assert await session.ask("finish(6 * 7)") == 42
