"""An S3 server and a stand-in for the Hugging Face hub, both on loopback."""

import hashlib
import json
import logging
import os
import re
import threading
import time
import urllib.request
from contextlib import contextmanager
from urllib.parse import unquote

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "MADEUPKEYID0123", "made-up/secret+0123456789"


def s3_environment(port):
    """With these variables, a client can reach nothing but this port."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Server:
    """Serves a WSGI `app`, and notes each request. It can go away, and refuse connections for a while."""

    def __init__(self, app):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self.port, self.requests, self.outage, self._timer = app, 0, [], None, None
        self._start()

    def go_away(self, pattern, seconds):
        """Go away for so many `seconds` at the first request that matches, as in "PUT /bucket/name"."""
        self.outage = pattern, seconds

    def _start(self):
        self._server = make_server("127.0.0.1", self.port, self._serve, threaded=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _serve(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        self.requests.append((time.monotonic(), request))
        if (outage := self.outage) and re.search(outage[0], request):
            self.outage = None
            self._server.shutdown()
            self._timer = threading.Timer(outage[1], self._start)
            self._timer.start()
            return Response(status=503)(environ, start_response)
        return self.app(environ, start_response)

    def count(self, pattern):
        return sum(bool(re.search(pattern, request)) for _, request in self.requests)

    def close(self):
        if self._timer:
            self._timer.join()
        self._server.shutdown()


@contextmanager
def s3_server():
    """moto's S3, with an empty bucket that is named `bucket`."""
    from moto.server import create_backend_app

    server = Server(create_backend_app("s3"))
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"http://127.0.0.1:{server.port}/bucket", method="PUT")).close()
        yield server
    finally:
        server.close()


def hub_app(files):
    """The hub's routes for the data set `owner/set`, whose `files` are bytes by path."""

    def entry(path):
        if path not in files:
            return {"type": "directory", "path": path, "oid": "0" * 40}
        return {"type": "file", "path": path, "size": len(files[path]), "oid": hashlib.sha1(files[path]).hexdigest()}

    @Request.application
    def app(request):
        route, answer = unquote(request.path), None
        if tree := re.fullmatch(r"/api/datasets/owner/set/tree/main/?(.*)", route):
            folder = f"{tree[1]}/" if tree[1] else ""
            names = {folder + path.removeprefix(folder).split("/")[0] for path in files if path.startswith(folder)}
            if not names:
                return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
            answer = list(map(entry, sorted(names)))
        elif route == "/api/datasets/owner/set/paths-info/main":
            answer = [entry(path) for path in request.form.getlist("paths") if path in files]
        elif re.fullmatch(r"/api/datasets/owner/set(/revision/main)?", route):
            answer = {"id": "owner/set", "sha": "1" * 40}
        elif (path := route.removeprefix("/datasets/owner/set/resolve/main/")) in files:
            return Response(files[path], headers={"ETag": entry(path)["oid"], "X-Repo-Commit": "1" * 40})
        if answer is None:
            return Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        return Response(json.dumps(answer), mimetype="application/json")

    return app
