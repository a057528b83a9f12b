"""The settings under `study`, which `experiment=ica_coding` and `experiment=ica_speakers` add. Imports no torch."""

from typing import Any, ClassVar

from gender_torch.schema import Config, define_setting


def define_adaptation_steps() -> Any:
    return define_setting(500, "Gradient steps that adapt a basis to one speaker.", (1, 10_000_000))


class CodingStudyConfig(Config):
    type: ClassVar[str] = "coding"
    figure_name: ClassVar[str] = "rate_distortion.png"
    speakers: int = define_setting(10, "Maximum number of held-out speakers of each gender to code.", (1, 1000))
    adaptation_steps: int = define_adaptation_steps()


class SpeakerStudyConfig(Config):
    type: ClassVar[str] = "speakers"
    figure_name: ClassVar[str] = "identification.png"
    durations: tuple[float, ...] = define_setting(
        (0.1, 0.25, 0.5, 1, 2, 4), "Seconds of speech in a test excerpt.", (0.01, 600)
    )
    mixtures: int = define_setting(32, "Gaussians in each speaker's mixture.", (1, 1024))
    adaptation_steps: int = define_adaptation_steps()


StudyConfig = CodingStudyConfig | SpeakerStudyConfig
