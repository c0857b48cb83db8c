"""A frontend that has only the standard channels, as a console has, on the installed kernelspec."""

import contextlib

from jupyter_client.manager import start_new_async_kernel


class Frontend:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    async def run(self, code, answer=None):
        """Its outputs as text. `answer` is for every question, or a list with one for each; None takes no input."""
        texts, self.prompts, self.hidden = [], [], []

        def on_output(message):
            assert not message["msg_type"].startswith("comm"), "a frontend saw the bridge's traffic"
            content = message["content"]
            texts.append(content.get("text") or content.get("evalue") or content.get("data", {}).get("text/plain", ""))

        def on_input(message):
            self.prompts.append(message["content"]["prompt"])
            self.hidden.append(message["content"]["password"])
            given = answer.pop(0) if isinstance(answer, list) else answer
            self.client.input(given() if callable(given) else given)

        options = {"output_hook": on_output, "stdin_hook": on_input, "allow_stdin": answer is not None}
        await self.client.execute_interactive(code, timeout=60, stop_on_error=False, **options)
        return "".join(texts)


@contextlib.asynccontextmanager
async def stock_frontend(**options):
    manager, client = await start_new_async_kernel(kernel_name="hostbridge", **options)
    try:
        yield Frontend(manager, client)
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
