"""Checks that apply to the utterances of every layout."""

import os
from collections.abc import Iterable, Iterator

from gender_torch import LABELS
from gender_torch.corpora.labels import assign_label
from gender_torch.corpora.record import Corpus, Utterance, format_names
from gender_torch.errors import InputError


def validate_utterances(corpus: Corpus, utterances: Iterable[Utterance], *, labelled: bool) -> Iterator[Utterance]:
    """Yield each distinct utterance once, and count the excluded ones by reason in `corpus.excluded_row_counts`.

    With `corpus.keep_rows`, duplicates are yielded too.
    If `labelled`, utterances without a class or with an `error` are excluded, and an utterance with two classes or a
    speaker with two genders raises `InputError`. So does an empty result.
    """
    column, is_by_gender = corpus.label_column, corpus.is_labelled_by_gender
    labels_by_hash: dict[int, str | None] = {}  # a 64-bit hash takes far less memory than the utterance's name
    genders_by_speaker: dict[str, str | None] = {}
    conflicts = set()
    for utterance in utterances:
        if utterance.error and labelled:
            corpus.excluded_row_counts[utterance.error] += 1
            continue
        if "\0" in utterance.path:
            raise InputError(f"{corpus.path}: the path {utterance.path!r} contains a NUL character")
        if column:
            utterance = assign_label(utterance, column)
        label, speaker = utterance.reference_label if is_by_gender else utterance.label, utterance.speaker
        if not (label if column else label in LABELS):
            if labelled:
                corpus.excluded_row_counts[f"gender '{label}'" if label else f"no {column or 'gender'}"] += 1
                continue
            if label:
                utterance, label = utterance._replace(gender=None), None
        key = hash((os.path.normpath(utterance.path), utterance.start or 0, utterance.end, utterance.channel))
        if key in labels_by_hash and not corpus.keep_rows:
            corpus.excluded_row_counts["duplicate"] += 1
        else:
            labels_by_hash.setdefault(key, label)
            yield utterance
        if speaker and is_by_gender and genders_by_speaker.setdefault(speaker, label) != label:
            conflicts.add(f"speaker {speaker}")
        elif labels_by_hash[key] != label:
            conflicts.add(utterance.name)
    if conflicts and labelled:
        cause = f"has two values of `{column}`" if column else "labelled both female and male"
        raise InputError(f"{corpus.path}: {cause}: {format_names(conflicts)}")
    if not labels_by_hash:
        reasons = format_names(f"{reason}: {count}" for reason, count in corpus.excluded_row_counts.items())
        expected = "recording labelled female or male" if labelled else "recording"
        expected = f"recording with a `{column}`" if column else expected
        raise InputError(f"{corpus.path}: lists no {expected}" + (f" (excluded: {reasons})" if reasons else ""))
