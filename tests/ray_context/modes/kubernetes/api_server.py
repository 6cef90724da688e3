"""A fake of the part of the Kubernetes API that Spark uses. It records all that it receives."""

import asyncio
import copy
import itertools
import json
import re
import socket
import threading
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from aiohttp import web

TOKEN = "token-of-the-test"
NAMESPACE = "team"


class ApiServer:
    """`node` has `start(pod, server)` and `stop(pod)`, and reports through `set_status`."""

    def __init__(self, node):
        self.node = node
        self.objects = {}  # by kind and name
        self.created = []
        self._watches = []
        self._versions = itertools.count(1)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._run(self._serve())
        return self

    def __exit__(self, *error):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def pods(self, role):
        """Returns all pods with this role that were ever created."""
        pods = (found for found in self.created if found["kind"] == "Pod")
        return [pod for pod in pods if pod["metadata"]["labels"]["spark-role"] == role]

    def set_status(self, pod, **status):
        async def change():
            if stored := self.objects.get(("pods", pod["metadata"]["name"])):
                stored["status"] = status
                await self._announce("pods", "MODIFIED", stored)

        asyncio.run_coroutine_threadsafe(change(), self._loop)

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _serve(self):
        app = web.Application()
        for tail in ("", "/{name}"):
            app.router.add_route("*", "/api/v1/namespaces/{namespace}/{kind}" + tail, self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket).start()

    async def _handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return _failure(401, "Unauthorized")
        if request.match_info["namespace"] != NAMESPACE:
            return _failure(403, "Forbidden")
        kind, name = request.match_info["kind"], request.match_info.get("name")
        if request.method == "POST" or "apply-patch" in request.content_type:
            return web.json_response(await self._create(kind, json.loads(await request.read())))
        if request.query.get("watch") == "true":
            return await self._watch(kind, request)
        found = [
            stored
            for (its_kind, its_name), stored in self.objects.items()
            if its_kind == kind and name in (None, its_name) and _matches(stored, request.query)
        ]
        if request.method == "DELETE":
            for stored in found:
                self.objects.pop((kind, stored["metadata"]["name"]), None)
                if kind == "pods":
                    self.node.stop(stored)
                await self._announce(kind, "DELETED", stored)
        if name:
            return web.json_response(found[0]) if found else _failure(404, "NotFound")
        metadata = {"resourceVersion": str(next(self._versions))}
        listed = {"pods": "PodList", "configmaps": "ConfigMapList"}.get(kind, "List")
        return web.json_response(
            {"apiVersion": "v1", "kind": listed, "metadata": metadata, "items": found}
        )

    async def _create(self, kind, given):
        self.created.append(copy.deepcopy(given))
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        given["metadata"] |= {"namespace": NAMESPACE, "creationTimestamp": now}
        given["metadata"]["uid"] = str(uuid.uuid4())
        self.objects[kind, given["metadata"]["name"]] = given
        if kind == "pods":
            given["status"] = {"phase": "Pending"}
            self.node.start(given, self)
        await self._announce(kind, "ADDED", given)
        return given

    async def _watch(self, kind, request):
        link = web.WebSocketResponse()
        await link.prepare(request)
        self._watches.append(watch := (kind, request.query, link))
        for (its_kind, _), stored in list(self.objects.items()):
            if its_kind == kind and _matches(stored, request.query):
                await link.send_json({"type": "ADDED", "object": stored})
        async for _ in link:
            pass
        self._watches.remove(watch)
        return link

    async def _announce(self, kind, event, stored):
        stored["metadata"]["resourceVersion"] = str(next(self._versions))
        for its_kind, query, link in list(self._watches):
            if its_kind == kind and _matches(stored, query):
                with suppress(ConnectionError):
                    await link.send_json({"type": event, "object": stored})


def _matches(stored, query):
    values = {
        **stored["metadata"].get("labels", {}),
        "metadata.name": stored["metadata"]["name"],
        "status.phase": stored.get("status", {}).get("phase"),
    }
    selectors = f"{query.get('labelSelector', '')},{query.get('fieldSelector', '')}"
    terms = re.findall(r"([\w./-]+)(!=|=| in | notin )(\([^)]*\)|[^,]*)", selectors)
    return all(
        (values.get(key) in wanted.strip("()").split(",")) == (relation in ("=", " in "))
        for key, relation, wanted in terms
    )


def _failure(code, reason):
    status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code}
    return web.json_response({**status, "reason": reason, "message": reason}, status=code)
