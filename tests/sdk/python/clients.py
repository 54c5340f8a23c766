"""Lets one scenario, written without `await`, drive either Python client.

The SDK is not patched. Its objects are held in a `Driven`, which passes each call on, waits
for the answer, and notes the method for `test_surface`.
"""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import e2b
import surface

TIMEOUT = 300


class Driven:
    def __init__(self, client, target):
        self._client, self._target = client, target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        method = surface.name_of(self._target, name)
        if not inspect.isroutine(value):
            self._client.returned.add(method)
            return self._client.hold(value)

        def call(*arguments, **options):
            self._client.called.add(method)
            result = self._client.call(value, *arguments, **options)
            self._client.returned.add(method)
            return result

        return call

    def __call__(self, *arguments, **options):
        return self._client.call(self._target, *arguments, **options)


def bare(value):
    return value._target if isinstance(value, Driven) else value


class Client:
    def __init__(self):
        self.called, self.returned = set(), set()
        self.e2b = Driven(self, e2b)
        self.Sandbox, self.Template, self.Secret, self.Volume = self.classes_of(e2b)

    def classes_of(self, source):
        names = ["Sandbox", "Template", "Secret", "Volume"]
        return [self.hold(getattr(source, self.prefix + name)) for name in names]

    def call(self, function, *arguments, **options):
        return self.hold(self.finish(lambda: function(*map(bare, arguments), **options)))

    def hold(self, value):
        if isinstance(value, list):
            return [self.hold(item) for item in value]
        return Driven(self, value) if surface.covers(value) else value


class Sync(Client):
    prefix = ""

    def finish(self, work):
        return work()

    def enter(self, manager, body):
        with bare(manager):
            body()

    def chunks(self, reader):
        return list(bare(reader))

    def source(self, chunks):
        return iter(chunks)

    def stream_input(self, part, pid, chunks):
        part.stream_input(pid, chunks)

    def terminal(self, start, on_data):
        """Gives the handle, and a function that waits for its end."""
        handle = start()
        return handle, ThreadPoolExecutor(1).submit(handle.wait, on_pty=on_data).result

    def watch(self, files, path, **options):
        """Gives the handle, and a function that lists the events so far."""
        handle, events = files.watch_dir(path, **options), []

        def so_far():
            events.extend(handle.get_new_events())
            return events

        return handle, so_far


class Async(Client):
    prefix = "Async"

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        super().__init__()

    def finish(self, work):
        async def in_loop():
            result = work()
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(in_loop(), self.loop).result(TIMEOUT)

    def enter(self, manager, body):
        async def within():
            async with bare(manager):
                await asyncio.to_thread(body)

        self.finish(within)

    def chunks(self, reader):
        async def collect():
            return [chunk async for chunk in bare(reader)]

        return self.finish(collect)

    async def source(self, chunks):
        for chunk in chunks:
            yield chunk

    def stream_input(self, part, pid, chunks):
        handle = part.stream_input(pid)
        for chunk in chunks:
            handle.send(chunk)
        handle.close()

    def terminal(self, start, on_data):
        handle = start(on_data=on_data)
        return handle, handle.wait

    def watch(self, files, path, **options):
        events = []
        return files.watch_dir(path, on_event=events.append, **options), lambda: events
