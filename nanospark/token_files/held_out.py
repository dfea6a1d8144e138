"""Validate a run that has an init_from on text which that model was not trained on. splitter.py draws the split."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from nanospark.common.errors import UserError
from nanospark.common.model_folder import SPLIT_FILE, find_model, splits_of
from nanospark.common.storage import record_in
from nanospark.text_readers.records import Document, make_document
from nanospark.text_readers.splits import SplitCorpus
from nanospark.text_readers.splitter import Sketch, Splitter
from nanospark.token_files.data_folder import DataFolder


class EarlierSplits:
    """What a model knows about the text that it was trained on."""

    def __init__(self, model: str) -> None:
        self.folder, self.stored = find_model(model, []), splits_of(model)
        record = record_in(self.folder / "run.json") or record_in(self.folder / "state.json")
        self.data = str(record.get("identity", {}).get("data"))  # the identities of its data folders
        self.digest = hashlib.sha256(repr([self.stored, self.data]).encode()).hexdigest()[:16]
        try:
            self.splitters = [Splitter(**each) for each in self.stored or ()]
            Sketch(*(each.trained for each in self.splitters))
        except (TypeError, ValueError):
            raise UserError(f"{self.folder / SPLIT_FILE} is damaged. Copy it again, or delete it.") from None

    def pass_to(self, corpus: SplitCorpus) -> None:
        """A model from before split.json existed is validated on its own validation split, if that is still there."""
        corpus.earlier = self.splitters
        if self.stored is not None or corpus.val:
            return
        out_dir = self.folder.resolve().parents[(self.folder / "state.json").exists()]
        run = record_in(out_dir / "run.json").get("config", {})
        with suppress(UserError, KeyError, TypeError):
            # The run's paths are relative to where it was started, which need not be here.
            started_in = os.path.normpath(out_dir / os.path.relpath(".", run["out_dir"]))
            data = DataFolder(Path(started_in, run["data_dir"]))
            has_its_name = Path(data.meta["corpus"]).name == Path(corpus.cfg.corpus_name).name
            if data.identity() in self.data and has_its_name and not data.is_chat:
                corpus.val = StoredValidation(data)

    def suits(self, data: DataFolder) -> bool:
        """Whether the folder's validation split takes account of this model's training text."""
        meta, own = data.meta, data.meta.get("split")
        if self.stored == [] or meta["sources"].get("val_corpus"):  # we know nothing of its text, or the user chose
            return True
        if meta.get("follows") == self.digest or data.identity() in self.data or own in (self.stored or ()):
            return True
        if not (own and self.stored):
            return False
        return not any(
            old.may_have_trained_on(Splitter(**own), Sketch(own["trained"]).hashes) for old in self.splitters
        )

    def has_not_seen(self, data: DataFolder) -> bool:
        """Whether a lower loss on the folder's validation split is a real gain."""
        return self.suits(data) and not data.meta.get("split", {}).get("may_be_seen")


class StoredValidation:
    """The validation split of a data folder, as a source of documents."""

    def __init__(self, data: DataFolder) -> None:
        self.data, self.source = data, str(data.path / "val.bin")

    def documents(self) -> Iterator[Document]:
        ids = np.fromfile(self.source, self.data.dtype)
        for part in np.split(ids, self.data.document_ends("val")[:-1]):
            yield make_document(self.data.tokenizer.decode(part.tolist()), self.source)
