"""Select a subset of a corpus, and partition it into train, dev and test splits.

A split holds out whole *units*: speakers, or utterances if each class is one speaker. Each *stratum* of units, which
is a class if no speaker has two and otherwise a gender, contributes the same fraction.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from gender_torch.corpora.labels import are_labels_speakers
from gender_torch.corpora.record import Corpus, Utterance, format_names, normalize_column_name
from gender_torch.diagnostics import Diagnostic, DiagnosticCode
from gender_torch.errors import InputError

MIN_SPEAKERS_FOR_DEV = 5  # training units in a stratum; with fewer, it contributes none to the dev split

Unit = tuple[str, str]  # stratum, and speaker key or utterance name
GetUnit = Callable[[Utterance], Unit]
AddNote = Callable[[DiagnosticCode, str], None]


class Splits(NamedTuple):
    train: list[Utterance]
    dev: list[Utterance]
    test: list[Utterance]
    notes: list[Diagnostic]


def split(
    corpus: Corpus,
    *,
    seed: int,
    test_fraction: float = 0.2,
    dev_fraction: float = 0.1,
    fold: tuple[int, int] | None = None,
) -> Splits:
    """Follow the predefined split of `corpus`, and create a missing dev or test split from held-out speakers.

    Args:
        corpus: The utterances to partition. Their order does not affect the result.
        seed: Determines which speakers are held out.
        test_fraction: The fraction of each stratum's units to test on; 0 holds out none.
        dev_fraction: The fraction of each stratum's remaining units to use as the dev split.
        fold: `(index, count)`. Ignore the predefined split, divide all units into `count` groups, and test on
            the group at the zero-based `index`.
    """
    if not (0 <= test_fraction < 1 and 0 <= dev_fraction < 1):
        raise InputError(f"test_fraction and dev_fraction must be in [0, 1), got {test_fraction} and {dev_fraction}")
    utterances = sorted(corpus.utterances, key=_get_sort_key)
    has_predefined_split = any(utterance.split for utterance in utterances)
    notes: list[Diagnostic] = []
    get_unit = _select_unit_function(utterances)

    def add_note(code: DiagnosticCode, message: str) -> None:
        notes.append(Diagnostic(code, corpus.path, message))

    if fold is None:
        train, dev, test = _apply_predefined_split(utterances, get_unit, add_note)
        if not test and test_fraction:
            train, test = _hold_out_fraction(train, _shuffle_units(train, get_unit, seed), test_fraction, get_unit)
            if has_predefined_split:
                add_note(
                    DiagnosticCode.NO_TEST_SPLIT,
                    "The predefined split has no test rows, so test speakers are held out.",
                )
    else:
        dev = []
        test_units = _take_fold(_shuffle_units(utterances, get_unit, seed), *fold, corpus.path)
        train, test = _hold_out_units(utterances, test_units, get_unit)
        if has_predefined_split:
            add_note(
                DiagnosticCode.PREDEFINED_SPLIT_IGNORED,
                "Cross-validation uses every speaker and ignores the predefined split.",
            )
    strata = _shuffle_units(train, get_unit, seed)
    large_strata = [stratum for stratum in strata if len(stratum) >= MIN_SPEAKERS_FOR_DEV]
    # Calibration needs two classes, which one stratum has only if its speakers have several.
    if not dev and dev_fraction and len(large_strata) >= (min(2, len(strata)) if get_unit is _get_class_speaker else 1):
        train, dev = _hold_out_fraction(train, large_strata, dev_fraction, get_unit)
    _diagnose_units(train, dev, test, get_unit, add_note)
    _diagnose_classes(train, test, add_note)
    return Splits(train, dev, test, notes)


def select(
    corpus: Corpus,
    *,
    where: Mapping[str, str | list[str]] | None = None,
    speakers: int | None = None,
    per_speaker: int | None = None,
) -> Corpus:
    """Return a copy of `corpus` with a subset of its utterances, sorted by path.

    Args:
        corpus: The utterances to select from.
        where: The accepted value or values of each column, compared case-insensitively. Applied first.
        speakers: The maximum number of speakers of each stratum. If each class is a speaker, of each gender.
        per_speaker: The maximum number of utterances of each speaker.
    """
    if any(count is not None and count < 1 for count in (speakers, per_speaker)):
        raise InputError(f"speakers and per_speaker must be at least 1, got {speakers} and {per_speaker}")
    utterances = sorted(corpus.utterances, key=_get_sort_key)
    for heading, values in (where or {}).items():
        column = normalize_column_name(heading)
        value_list = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
        accepted_values = {str(value).lower() for value in value_list}
        cells = [(utterance.get_column(column) or "").lower() for utterance in utterances]
        utterances = [utterance for utterance, cell in zip(utterances, cells, strict=True) if cell in accepted_values]
        if not utterances:
            actual_values = format_names(set(cells) - {""})
            hint = f"its values are {actual_values}" if actual_values else "there is no such column"
            raise InputError(f"{corpus.path}: no row has {column} = {format_names(accepted_values)}; {hint}")
    get_speaker = _select_unit_function(utterances)
    get_speaker = _get_gender_speaker if get_speaker is _get_class_utterance else get_speaker
    utterance_counts: dict[Unit, int] = {}
    speaker_counts: Counter[str] = Counter()  # by stratum
    selected = []
    for utterance in utterances:
        identity = get_speaker(utterance)
        if identity not in utterance_counts and speaker_counts[identity[0]] != speakers:
            utterance_counts[identity] = 0
            speaker_counts[identity[0]] += 1
        if identity in utterance_counts and utterance_counts[identity] != per_speaker:
            utterance_counts[identity] += 1
            selected.append(utterance)
    deselected_speakers = corpus.deselected_speakers
    if len(selected) < len(corpus.utterances):
        deselected_speakers |= _get_speakers(corpus.utterances) - _get_speakers(selected)
    return replace(corpus, utterances=selected, deselected_speakers=deselected_speakers)


def exclude_speakers(splits: Splits, speakers: Iterable[str], corpus: Corpus) -> Splits:
    """Remove `speakers` from the train and dev parts of `splits`. The test split is unchanged.

    A speaker that `corpus` did not contain even before `select` raises `InputError`.
    """
    excluded = set(speakers)
    if unknown := excluded - corpus.deselected_speakers - _get_speakers(corpus.utterances):
        raise InputError(f"data.without: {corpus.path} has no speaker {format_names(unknown)}")
    train, dev = ([utterance for utterance in part if utterance.speaker not in excluded] for part in splits[:2])
    return splits._replace(train=train, dev=dev)


def _get_sort_key(utterance: Utterance) -> tuple[str, int, float, float]:
    return utterance.path, utterance.channel or 0, utterance.start or 0, utterance.end or 0


def _select_unit_function(utterances: list[Utterance]) -> GetUnit:
    if not any(utterance.label for utterance in utterances):
        return _get_class_speaker
    if are_labels_speakers(utterances):
        return _get_class_utterance
    speaker_count = len({utterance.speaker_key for utterance in utterances})
    for get_unit in (_get_class_speaker, _get_gender_speaker):
        if len(set(map(get_unit, utterances))) == speaker_count:  # no speaker is in two strata
            return get_unit
    return lambda utterance: ("", utterance.speaker_key)


def _get_class_speaker(utterance: Utterance) -> Unit:
    return utterance.reference_label, utterance.speaker_key


def _get_gender_speaker(utterance: Utterance) -> Unit:
    return utterance.gender or "", utterance.speaker_key


def _get_class_utterance(utterance: Utterance) -> Unit:
    return utterance.reference_label, utterance.name


def _get_speakers(utterances: list[Utterance]) -> set[str]:
    return {utterance.speaker for utterance in utterances if utterance.speaker}


def _apply_predefined_split(
    utterances: list[Utterance], get_unit: GetUnit, add_note: AddNote
) -> tuple[list[Utterance], ...]:
    dev, test = ([utterance for utterance in utterances if utterance.split == name] for name in ("dev", "test"))
    held_out = set(map(get_unit, dev + test))
    train = [
        utterance
        for utterance in utterances
        if utterance.split == "train" or (not utterance.split and get_unit(utterance) not in held_out)
    ]
    unassigned_count = sum(not utterance.split for utterance in utterances)
    if unassigned_count == len(utterances):
        return train, dev, test
    if unused_count := len(utterances) - len(train) - len(dev) - len(test):
        add_note(
            DiagnosticCode.UNASSIGNED_ROWS_UNUSED,
            f"{unused_count} rows with no split are not used, as their speakers are in dev or test.",
        )
    if unassigned_count > unused_count:
        add_note(
            DiagnosticCode.UNASSIGNED_ROWS_TRAINED,
            f"{unassigned_count - unused_count} rows with no split count as training rows.",
        )
    if not train:
        add_note(
            DiagnosticCode.NO_TRAIN_SPLIT,
            f"The corpus has no train rows, so its {'dev' if dev else 'test'} rows are used for training.",
        )
        train, dev, test = (dev, [], test) if dev else (test, [], [])
    return train, dev, test


def _shuffle_units(utterances: list[Utterance], get_unit: GetUnit, seed: int) -> list[list[Unit]]:
    """Return one list of units per stratum, in an order that depends only on `seed` and the units."""
    strata = defaultdict(list)
    for unit in sorted(set(map(get_unit, utterances))):
        strata[unit[0]].append(unit)
    for name, stratum in strata.items():
        random.Random(f"{seed} {name}".encode(errors="surrogateescape")).shuffle(stratum)
    return list(strata.values())


def _hold_out_fraction(
    utterances: list[Utterance], strata: list[list[Unit]], fraction: float, get_unit: GetUnit
) -> tuple[list[Utterance], list[Utterance]]:
    """Hold out `fraction` of each of `strata`: at least one unit, but never the last of a stratum or of a class."""
    unit_labels = defaultdict(set)
    for utterance in utterances:
        unit_labels[get_unit(utterance)].add(utterance.reference_label)
    unit_counts = Counter(label for labels in unit_labels.values() for label in labels)
    held_out = []
    for stratum in strata:
        removable_units = (unit for unit in stratum if all(unit_counts[label] > 1 for label in unit_labels[unit]))
        for unit in islice(removable_units, min(max(round(fraction * len(stratum)), 1), len(stratum) - 1)):
            unit_counts.subtract(unit_labels[unit])
            held_out.append(unit)
    return _hold_out_units(utterances, held_out, get_unit)


def _take_fold(strata: list[list[Unit]], fold_index: int, fold_count: int, corpus_path: str) -> list[Unit]:
    """Assign units to folds round-robin, stratum by stratum. A stratum's only unit is never held out."""
    units = [unit for stratum in strata if len(stratum) > 1 for unit in stratum]
    if fold_count < 2 or not 0 <= fold_index < fold_count:
        raise InputError(
            f"cross-validation needs at least 2 folds and a zero-based index, got index {fold_index} of {fold_count}"
        )
    if fold_count > len(units):
        raise InputError(f"{corpus_path}: {fold_count} folds, but only {len(units)} speakers can be held out")
    return units[fold_index::fold_count]


def _hold_out_units(
    utterances: list[Utterance], units: list[Unit], get_unit: GetUnit
) -> tuple[list[Utterance], list[Utterance]]:
    """Return the utterances of all other units, and those of `units`."""
    unit_set = set(units)
    remaining: list[Utterance] = []
    held_out: list[Utterance] = []
    for utterance in utterances:
        (held_out if get_unit(utterance) in unit_set else remaining).append(utterance)
    return remaining, held_out


def _diagnose_units(
    train: list[Utterance], dev: list[Utterance], test: list[Utterance], get_unit: GetUnit, add_note: AddNote
) -> None:
    if get_unit is _get_class_utterance:
        message = "Each class is one speaker, so the error is that of other utterances of the training speakers."
        add_note(DiagnosticCode.UTTERANCES_HELD_OUT, message)
    if unnamed_count := sum(not utterance.speaker for utterance in train + dev + test):
        add_note(
            DiagnosticCode.NO_SPEAKER_IDS,
            f"{unnamed_count} utterances have no speaker ID, so each file counts as one speaker: "
            "speakers may overlap between training and test, which biases the error downward.",
        )
    test_speakers = set(map(get_unit, test))
    if shared_speakers := test_speakers.intersection(map(get_unit, train + dev)):
        add_note(
            DiagnosticCode.SPEAKER_OVERLAP,
            f"The predefined split shares speakers: {len(shared_speakers)} of the {len(test_speakers)} test speakers "
            "are also in train or dev, so the error is not that of unseen speakers.",
        )


def _diagnose_classes(train: list[Utterance], test: list[Utterance], add_note: AddNote) -> None:
    train_labels, test_labels = ({utterance.reference_label for utterance in part} - {""} for part in (train, test))
    if not any(utterance.label for utterance in train + test):
        for gender in sorted(train_labels - test_labels):
            add_note(DiagnosticCode.GENDER_NOT_TESTED, f"No {gender} speaker is held out for testing.")
        return
    if untested := train_labels - test_labels:
        add_note(DiagnosticCode.LABEL_NOT_TESTED, f"No test recording has these labels: {format_names(untested)}.")
    if untrained := test_labels - train_labels:
        message = f"No training recording has these labels, so they count as errors: {format_names(untrained)}."
        add_note(DiagnosticCode.LABEL_NOT_TRAINED, message)
