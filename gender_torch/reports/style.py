"""Colors shared by figures and HTML reports. They differ in lightness as well as hue, so they print in grayscale."""

from typing import NamedTuple

from gender_torch.evaluation.speaking_time import LabelTime, TurnCategory
from gender_torch.inference.results import NO_SPEECH
from gender_torch.models.config import MUSIC, NOISE, SILENCE, SPEECH

COLORS = {"female": "#e0812b", "male": "#1f5386"}
NEUTRAL_COLOR = "#444444"
CLASS_COLORS = (*COLORS.values(), "#56b4e9", "#f0e442", "#009e73", "#3b1022")  # for the labels with the most time


class TurnStyle(NamedTuple):
    description: str
    color: str


KIND_STYLES = {
    MUSIC: TurnStyle("music", "#d7b5e3"),
    NOISE: TurnStyle("noise", "#7a7a7a"),
    SILENCE: TurnStyle("silence", "#ebebeb"),
}
UNKNOWN_KIND_STYLE = TurnStyle("no speech", "#e2e2e2")
OTHER_CLASS_STYLE = TurnStyle("other labels", "#c9bb98")


def assign_styles(time: LabelTime, has_genders: bool) -> dict[TurnCategory, TurnStyle]:
    """Return, in legend order, a style for at least each category of `time`.

    `has_genders` is whether the model's labels are the two genders. Of other labels, only those with the most time
    get their own color.
    """
    if has_genders:
        styles = {TurnCategory(label, SPEECH): TurnStyle(f"sounds {label}", color) for label, color in COLORS.items()}
    else:
        classes = sorted((x for x in time.seconds if x.kind == SPEECH), key=lambda x: (-time.seconds[x], x.label))
        labels = sorted(category.label for category in classes[: len(CLASS_COLORS)])
        colors = {label: COLORS[label] for label in labels if label in COLORS}
        free_colors = (color for color in CLASS_COLORS if color not in colors.values())
        styles = {TurnCategory(x, SPEECH): TurnStyle(x, colors.get(x) or next(free_colors)) for x in labels}
        styles |= dict.fromkeys(classes[len(CLASS_COLORS) :], OTHER_CLASS_STYLE)
    if any(category.kind in KIND_STYLES for category in time.seconds):
        styles |= {TurnCategory(NO_SPEECH, kind): style for kind, style in KIND_STYLES.items()}
    if (unknown_category := TurnCategory(NO_SPEECH, None)) in time.seconds:
        styles[unknown_category] = UNKNOWN_KIND_STYLE
    return styles
