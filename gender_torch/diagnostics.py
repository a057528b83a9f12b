"""Problems with one input that do not stop a command, identified by a code rather than by their wording."""

from enum import StrEnum, auto
from typing import NamedTuple


class DiagnosticCode(StrEnum):
    UNREADABLE = auto()  # the source cannot be listed or decoded
    TOO_SHORT = auto()  # fewer frames than the shortest path through the model's graph
    DECODER_WARNING = auto()  # decoded and used, although truncated or damaged, for example
    MULTIPLE_TALKERS = auto()  # the channels carry different talkers, and are scored separately

    # Reading a corpus
    CORPUS_SOURCE = auto()  # which tables or subdirectories were read
    ROWS_EXCLUDED = auto()
    UNVALIDATED_CLIPS = auto()
    GENDER_CONFLICT = auto()  # a speaker is labelled with both genders
    LABEL_CASE_VARIANTS = auto()  # two classes differ only in letter case
    MISSING_GENDER_TABLE = auto()
    UNSUPPORTED_COMMAND = auto()  # in Kaldi's wav.scp

    # Splitting a corpus
    NO_TRAIN_SPLIT = auto()
    NO_TEST_SPLIT = auto()
    PREDEFINED_SPLIT_IGNORED = auto()
    UNASSIGNED_ROWS_UNUSED = auto()
    UNASSIGNED_ROWS_TRAINED = auto()
    NO_SPEAKER_IDS = auto()
    SPEAKER_OVERLAP = auto()
    GENDER_NOT_TESTED = auto()
    LABEL_NOT_TESTED = auto()
    LABEL_NOT_TRAINED = auto()  # its test recordings count as errors
    UTTERANCES_HELD_OUT = auto()  # each class is one speaker, so speakers cannot be held out

    # Training
    DIGITAL_SILENCE = auto()  # every sample is equal, so ICA cannot use the recording
    INITIAL_MODEL = auto()  # `model.init` overrides the feature and structure settings
    NO_CALIBRATION_SPEAKERS = auto()
    DETECTOR_REMOVED = auto()  # it missed the speech of too many calibration clips
    POOLED_FOLDS = auto()
    BASIS_DATA = auto()  # the amount of speech from which a basis was learned
    CONVERGED = auto()
    NOT_CONVERGED = auto()

    # Evaluating a model
    SPLIT_SELECTED = auto()
    TRAINING_DATA_UNKNOWN = auto()
    AMBIGUOUS_SPEAKER_IDS = auto()  # equal to training speakers' IDs, in a corpus that appears unrelated


ERROR_CODES = frozenset({DiagnosticCode.UNREADABLE, DiagnosticCode.TOO_SHORT, DiagnosticCode.DIGITAL_SILENCE})


class Diagnostic(NamedTuple):
    code: DiagnosticCode
    path: str
    message: str

    def __str__(self) -> str:
        return self.message

    @property
    def is_error(self) -> bool:
        """Whether the input has no result."""
        return self.code in ERROR_CODES
