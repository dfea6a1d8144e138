"""A local stand-in for the hub's data set API. Each subfolder OWNER/NAME of a folder is a data set."""

import http.server
import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

PAGE_ENTRIES, BLOCK_BYTES = 1000, 2**18


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self, root: Path, bytes_per_second: float = 1e12, latency: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.bytes_per_second, self.latency, self.commit = root, bytes_per_second, latency, "1" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent: list[tuple[str, int]] = []  # the path and the number of bytes of each download
        self.fault: Callable[[str], int | str | None] = lambda path: None  # a status, or "drop" to hang up halfway


@contextmanager
def serving(root: Path, **options: float) -> Iterator[MockHub]:
    with MockHub(root, **options) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(http.server.BaseHTTPRequestHandler):
    server: MockHub

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        url, self.is_dropped = urlsplit(self.path), (fault := self.server.fault(self.path)) == "drop"
        if isinstance(fault, int):
            return self.reply(fault, {"Retry-After": "0"} if fault == 429 else {})
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path))
        if not found or not (folder := self.server.root / found[1]).is_dir():
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, path = found.groups()
        if action == "resolve":
            return self.send_file(folder / path, revision)
        if action == "tree":
            query = parse_qs(url.query.lower())
            paths = sorted((folder / path).glob("**/*" if query.get("recursive") == ["true"] else "*"))
            end = (start := int(query.get("cursor", ["0"])[0])) + PAGE_ENTRIES
            link = {"Link": f'<{self.server.url}{url.path}?recursive=true&cursor={end}>; rel="next"'}
            return self.reply(200, link if end < len(paths) else {}, [entry(folder, each) for each in paths[start:end]])
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, {}, [entry(folder, folder / each) for each in asked if (folder / each).exists()])
        self.reply(200, {}, {"id": found[1], "sha": self.server.commit})

    do_HEAD = do_POST = do_GET

    def reply(self, status: int, headers: dict[str, str], value: Any = None, size: int | None = None) -> None:
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        for name, text in (headers | {"Content-Length": str(size or len(body))}).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def send_file(self, file: Path, revision: str) -> None:
        headers = {"X-Repo-Commit": self.server.commit}
        if not file.is_file():
            return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})
        size, wanted = file.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, end = (int(wanted[1]), min(int(wanted[2] or size) + 1, size)) if wanted else (0, size)
        self.reply(206 if wanted else 200, headers | {"ETag": f'"{size}"'}, size=end - start)
        if self.command == "HEAD":
            return
        self.server.sent.append((f"{revision}/{file.name}", end - start))
        end, began = (start + end) // 2 if self.is_dropped else end, time.monotonic()
        with file.open("rb") as content, suppress(ConnectionError):
            content.seek(start)
            for at in range(start, end, BLOCK_BYTES):
                block = content.read(min(BLOCK_BYTES, end - at))
                time.sleep(max(0, began + (at + len(block) - start) / self.server.bytes_per_second - time.monotonic()))
                self.wfile.write(block)


def entry(folder: Path, path: Path) -> dict[str, Any]:
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": path.relative_to(folder).as_posix(), "size": path.stat().st_size, "oid": "0" * 40}
