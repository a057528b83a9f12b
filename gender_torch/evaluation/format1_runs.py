"""Recover the training data of a format-1 run, whose model file has no training digests, from its other files."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import yaml

from gender_torch import corpora, files
from gender_torch.corpora import Corpus, Utterance
from gender_torch.errors import InputError
from gender_torch.evaluation.overlap import compute_training_digests
from gender_torch.models.serialization import MODEL_FILE_NAME


def reconstruct_training_digests(model_path: files.Location, evaluated_corpus: Corpus) -> bytes | None:
    """Return the training digests of the run directory or model file at `model_path`, or None if they are unknown.

    The run's corpus is read from its `data.path`. If it has moved, `evaluated_corpus` substitutes for it, provided
    that it has all of the run's test recordings. Every other recording that the run selected counts as trained on.
    """
    run_directory = Path(model_path).parent if Path(model_path).name == MODEL_FILE_NAME else Path(model_path)
    config_path, predictions_path = run_directory / ".hydra" / "config.yaml", run_directory / "predictions.csv"
    files.check_input(config_path)
    files.check_input(predictions_path)
    try:
        data = dict(yaml.safe_load(config_path.read_bytes())["data"])
        with open(predictions_path, encoding="utf-8", errors="surrogateescape", newline="") as file:
            test_names = [row["path"] for row in csv.DictReader(file)]
    except (OSError, LookupError, TypeError, ValueError, csv.Error, yaml.YAMLError):
        return None
    with suppress(InputError):
        original_corpus = corpora.read_corpus(str(data.get("path") or run_directory / "demo"))
        return _compute_run_digests(original_corpus, data, test_names)
    with suppress(InputError):
        return _compute_run_digests(evaluated_corpus, data, test_names) if test_names else None
    return None


def _compute_run_digests(corpus: Corpus, data: dict[str, Any], test_names: Sequence[str]) -> bytes:
    selection = {key: data.get(key) for key in ("where", "speakers", "per_speaker")}
    utterances = corpora.select(corpus, **selection).utterances
    held_out = _match_names(utterances, test_names)
    test_paths = set() if data.get("folds") else {utterance.name for utterance in held_out}  # folds train on all
    without = data.get("without") or []
    excluded_speakers = set(map(str, without if isinstance(without, list) else [without]))
    trained = [
        utterance
        for utterance in utterances
        if utterance.name not in test_paths and utterance.speaker not in excluded_speakers
    ]
    return compute_training_digests(trained, held_out)


def _match_names(utterances: Sequence[Utterance], names: Sequence[str]) -> list[Utterance]:
    """Return the `utterances` that have `names`, comparing as many trailing path components as lets all match."""
    name_parts = [PurePath(name).parts for name in names]
    utterance_parts = [PurePath(utterance.name).parts for utterance in utterances]
    for depth in range(max(map(len, name_parts), default=1), 0, -1):
        suffixes = {parts[-depth:] for parts in name_parts}
        if suffixes <= {parts[-depth:] for parts in utterance_parts}:
            pairs = zip(utterances, utterance_parts, strict=True)
            return [utterance for utterance, parts in pairs if parts[-depth:] in suffixes]
    raise InputError("the corpus lacks some of the run's test recordings")
