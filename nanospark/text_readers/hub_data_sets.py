"""Stream the rows of a hub data set. Parquet is downloaded in pieces, several at a time, ahead of the reader.

A piece is a range of bytes that holds some row groups of the columns that we need. Pieces are written to their place
in a temporary file, which pyarrow reads. So memory stays flat, and the disk holds only the files that are under way.
Whole files, through hf_hub_download, took 1.6 times as long on a mock that limits each connection's speed.

Other formats are streamed by `datasets`, one request at a time. Once it reads a file, only its own retries apply.
"""

import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow.parquet

from nanospark.common.errors import UserError, first_line
from nanospark.common.hub import ask_hub, hub_request
from nanospark.common.prefetch import ahead
from nanospark.common.storage import expand

N_CONNECTIONS = 8
PIECE_BYTES = 2**24  # smaller pieces would reach the hub's limit on requests
TAIL_BYTES = GAP_BYTES = 2**20  # of a file, which usually covers its footer; of other columns within a piece
CARD_FILES = ("README.md", ".huggingface.yaml")  # these define a data set's subsets and splits
BROKEN_REMEDY = "Name another @revision, or download the other files and give their folder."
Rows = Iterator[tuple[int, dict[str, Any]]]  # each with the number of its file


def commit_of(name: str, revision: str | None = None) -> str | None:
    """The commit hash of a hub data set, or None for a local folder."""
    if expand(name).is_dir():
        return None
    with hub_request(name):  # this is the first request, so without a network we fail at once
        path = f"/api/datasets/{name}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
        return str(ask_hub(path, reconnect=False).json()["sha"])


def url_of(name: str, commit: str, path: str) -> str:
    return f"/datasets/{name}/resolve/{commit}/{quote(path)}"


@cache
def listing(name: str, commit: str) -> tuple[dict[str, int], dict[str, bytes]]:
    """The size of each file by its path, and the content of the card."""
    sizes, url = dict[str, int](), f"/api/datasets/{name}/tree/{commit}?recursive=true"
    while url:
        page = ask_hub(url)
        sizes |= {entry["path"]: entry["size"] for entry in page.json() if entry["type"] == "file"}
        url = page.links.get("next", {}).get("url")
    return sizes, {path: ask_hub(url_of(name, commit, path)).content for path in CARD_FILES if path in sizes}


@contextmanager
def outline(name: str, commit: str) -> Iterator[Path]:
    """A folder with the data set's card and empty files, in which datasets finds the splits as it would on the hub.

    If we let it ask the hub, one refused request would end the command.
    """
    sizes, card = listing(name, commit)
    with tempfile.TemporaryDirectory() as scratch:
        for path in sizes:
            file = Path(scratch, "files", path).resolve()
            if file.is_relative_to(Path(scratch).resolve()):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(card.get(path, b"{}" * path.endswith(".json")))
        yield Path(scratch, "files").resolve()


def subsets_of(name: str, commit: str | None) -> list[str]:
    import datasets

    with hub_request(name), outline(name, commit) if commit else nullcontext(name) as folder:
        return list(datasets.get_dataset_config_names(str(folder)))


class DataFiles(NamedTuple):
    paths: dict[str, list[str]]  # of each split, in datasets' order
    is_parquet: bool  # plain parquet files, which we can read without datasets


@cache
def data_files(name: str, subset: str | None, commit: str) -> DataFiles:
    import datasets

    sizes = listing(name, commit)[0]
    with outline(name, commit) as folder:
        builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(folder.with_name("cache")))
    splits = builder.config.data_files.items()
    paths = {str(split): [os.path.relpath(file, folder) for file in files] for split, files in splits}
    is_parquet = builder.name == "parquet" and not (builder.config.columns or builder.config.filters)
    return DataFiles(paths, is_parquet and set().union(*paths.values()) <= sizes.keys())


def splits_of(name: str, subset: str | None, commit: str | None) -> list[str]:
    import datasets

    with hub_request(name):
        if commit:
            return list(data_files(name, subset or None, commit).paths)
        return list(map(str, datasets.load_dataset_builder(os.path.expanduser(name), subset or None).config.data_files))


@contextmanager
def naming_broken_file(path: str) -> Iterator[None]:
    """The errors of a parser, unlike those of a request, don't say which file they are about."""
    try:
        yield
    except (ValueError, EOFError, pyarrow.ArrowException) as error:
        raise UserError(
            f"its file {path} is broken or cut short ({first_line(error)[:120]}). {BROKEN_REMEDY}"
        ) from None


def stream_rows(
    name: str, subset: str | None, split: str, commit: str | None, column: str = "", first: int = 0
) -> Rows:
    """The rows from the file number `first` on. If a parquet file has `column`, no other column is read."""
    import datasets

    name = os.path.expanduser(name)
    with hub_request(name):
        files = data_files(name, subset or None, commit) if commit else DataFiles({}, False)
        paths = files.paths.get(split, [])
        if commit and paths and files.is_parquet:
            sizes = listing(name, commit)[0]

            def open_file(number: int) -> RemoteParquet:
                with naming_broken_file(paths[number]):
                    return RemoteParquet(number, column, url_of(name, commit, paths[number]), sizes[paths[number]])

            opened = map_ahead(open_file, range(first, len(paths)))
            for piece in map_ahead(download, (piece for file in opened for piece in file.pieces())):
                with naming_broken_file(paths[piece.file.number]):
                    yield from piece.file.rows(piece.row_groups)
            return
        load = partial(datasets.load_dataset, name, subset or None, split=split, revision=commit, streaming=True)
        try:
            rows = load()
        except Exception:  # datasets gives up at some refused requests, so wait until the hub answers, and try again
            commit_of(name, commit)
            rows = load()
        if rows.info.builder_name == "parquet" and column in (rows.column_names or ()):
            rows = load(columns=[column], features=datasets.Features({column: rows.features[column]}))
        for number in range(first, rows.num_shards):
            with naming_broken_file(paths[number] if len(paths) == rows.num_shards else f"number {number + 1}"):
                yield from ((number, row) for row in rows.shard(rows.num_shards, number))


def map_ahead(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Like map, on several threads. Looking ahead starts after the first result, which may be all that is read."""
    threads = ThreadPoolExecutor(N_CONNECTIONS, "download")
    futures = (threads.submit(function, item) for item in items)
    try:
        for future in itertools.chain(itertools.islice(futures, 1), ahead(futures, N_CONNECTIONS - 1)):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


class Piece(NamedTuple):
    file: "RemoteParquet"
    start: int
    end: int
    row_groups: list[int]  # those that can be read once this piece and the ones before it have arrived


def download(piece: Piece) -> Piece:
    piece.file.fetch(piece.start, piece.end)
    return piece


class RemoteParquet:
    def __init__(self, number: int, column: str, url: str, size: int) -> None:
        self.number, self.url, self.tail_start = number, url, size
        self.copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.copy.close)
        self.fetch_tail(size - TAIL_BYTES)
        # A parquet file ends with its footer, the footer's length in four bytes, and PAR1.
        if size < 12 or os.pread(self.copy.fileno(), 4, size - 4) != b"PAR1":
            raise EOFError(f"its {size:,} bytes do not end in a parquet footer")
        self.fetch_tail(size - 8 - int.from_bytes(os.pread(self.copy.fileno(), 4, size - 8), "little"))
        self.parquet = pyarrow.parquet.ParquetFile(self.copy, buffer_size=2**20, pre_buffer=False)
        names = self.parquet.schema_arrow.names
        self.columns = [column] if column in names else names

    def fetch_tail(self, start: int) -> None:
        start = max(start, 0)
        self.fetch(start, self.tail_start)
        self.tail_start = min(start, self.tail_start)

    def fetch(self, start: int, end: int) -> None:
        end = min(end, self.tail_start)
        if start < end:
            content = ask_hub(self.url, {"Range": f"bytes={start}-{end - 1}"}).content
            if len(content) != end - start:
                raise OSError(f"asked for {end - start:,} bytes of {self.url}, and got {len(content):,}")
            while content:  # on a full disk, a write is cut short before one fails
                n_written = os.pwrite(self.copy.fileno(), content, end - len(content))
                content = content[n_written:]

    def pieces(self) -> list[Piece]:
        """The first row group is a piece of its own, so that reading can start at once."""
        pieces: list[Piece] = []
        for number in range(self.parquet.num_row_groups):
            group = self.parquet.metadata.row_group(number)
            if not group.num_rows:
                continue
            chunks = [group.column(index) for index in range(group.num_columns)]
            chunks = [
                each
                for each in chunks
                if f"{each.path_in_schema}.".startswith(tuple(f"{name}." for name in self.columns))
            ]
            starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
            start, end = (
                min(starts),
                max(at + each.total_compressed_size for at, each in zip(starts, chunks, strict=True)),
            )
            if len(pieces) > 1 and 0 <= start - pieces[-1].end < GAP_BYTES and end - pieces[-1].start <= PIECE_BYTES:
                pieces[-1] = pieces[-1]._replace(end=end)
            else:
                pieces += [Piece(self, at, min(at + PIECE_BYTES, end), []) for at in range(start, end, PIECE_BYTES)]
            pieces[-1].row_groups.append(number)
        return pieces

    def rows(self, row_groups: list[int]) -> Rows:
        import datasets

        stored = datasets.Features.from_arrow_schema(self.parquet.schema_arrow)
        features = datasets.Features({name: stored[name] for name in self.columns})  # some store objects as JSON
        for batch in self.parquet.iter_batches(256, row_groups, self.columns, use_threads=False) if row_groups else ():
            yield from ((self.number, features.decode_example(row)) for row in batch.to_pylist())
