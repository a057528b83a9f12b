"""HCopy's configuration files. Each setting is followed, known to have no effect on the features, or rejected."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gender_torch import files
from gender_torch.errors import InputError
from gender_torch.files import Location
from gender_torch.htk.parameter_files import HTK_UNITS_PER_SECOND
from gender_torch.htk.text_files import read_text

PARAMETER_KINDS = {"mfcc": "MFCC_E_D", "lpcc": "LPCEPSTRA_E_D"}  # by feature type
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_FILE_COUNT = 16  # the file and all that it includes
INCLUDE_PATTERN = re.compile(r"""#\s*include\s+(?:"([^"]*)"|'([^']*)'|(\S+))""")
SETTING_PATTERN = re.compile(r"""(?:(\w+)\s*:\s*)?(\w+)\s*=\s*("[^"]*"|'[^']*'|[^\s#]+)\s*""")
# HTK has no such setting, so an exported model keeps it in a comment.
SILENCE_COMMENT_PATTERN = re.compile(r"^# gender_torch: min_silence_ms = (\d+(?:\.\d+)?)\s*$", re.MULTILINE)

# By HTK's name: the feature setting, HTK's units in one of its units, and HTK's default.
FOLLOWED_SETTINGS = {
    "TARGETRATE": ("hop_ms", 1e4, "100000"),
    "WINDOWSIZE": ("window_ms", 1e4, "256000"),
    "PREEMCOEF": ("preemphasis", 1.0, "0.97"),
    "NUMCHANS": ("channels", 1, "20"),
    "LPCORDER": ("order", 1, "12"),
}
# Settings that change the features, and are supported with HTK's default value only.
FIXED_SETTINGS: dict[str, str | float] = {
    **dict.fromkeys(["USEHAMMING", "ENORMALISE", "RAWENERGY"], "T"),
    **dict.fromkeys(["USEPOWER", "ZMEANSOURCE", "SIMPLEDIFFS", "DOUBLEFFT", "V1COMPAT", "USESILDET"], "F"),
    **{"CEPLIFTER": 22, "CEPSCALE": 1, "ESCALE": 0.1, "SILFLOOR": 50, "DELTAWINDOW": 2, "ADDDITHER": 0},
    **{"LOFREQ": -1, "HIFREQ": -1, "WARPFREQ": 1, "SOURCEKIND": "WAVEFORM"},
}
NEUTRAL_SETTINGS = {
    # file formats, logging and other tools' options
    *("SOURCEFORMAT", "TARGETFORMAT", "SAVECOMPRESSED", "SAVEWITHCRC", "BYTEORDER", "NATURALREADORDER"),
    *("NATURALWRITEORDER", "HEADERSIZE", "NSAMPLES", "STEREOMODE", "SOURCELABEL", "TARGETLABEL", "TRACE"),
    *("MAXTRYOPEN", "ABORTONERR", "NONUMESCAPES", "EXTENDFILENAMES", "FORCECXTEXP", "ALLOWXWRDEXP", "ALLOWCXTEXP"),
    *("FORCEOUT", "BINARYACCFORMAT", "SAVEBINARY", "KEEPDISTINCT"),
    # used only by other parameter kinds, or when WARPFREQ or USESILDET differs from its default
    *("ACCWINDOW", "THIRDWINDOW", "FOURTHWINDOW", "COMPRESSFACT", "WARPLCUTOFF", "WARPUCUTOFF"),
    *("MEASURESIL", "OUTSILWARN", "SPEECHTHRESH", "SILENERGY", "AUDIOSIG"),
}


def _resolve_include(including_path: Path, name: str) -> Path:
    """HTK resolves `name` against its working directory, which is unknown: try ours and the including file's."""
    candidates = [path for path in (including_path.parent / name, Path(name)) if path.is_file()]
    if not candidates:
        raise InputError(f"{including_path}: the #include file {name!r} does not exist")
    if len({read_text(path, MAX_CONFIG_BYTES) for path in candidates}) > 1:
        raise InputError(f"{including_path}: #include {name!r} is ambiguous: {candidates[0]} and {name} differ")
    return candidates[0]


def _parse_settings(path: Path, opened_paths: list[Path]) -> Iterator[tuple[str, str, str]]:
    """Yield (module, name, value) in upper case and in file order, with `#include` directives expanded."""
    opened_paths.append(path)
    if len(opened_paths) > MAX_CONFIG_FILE_COUNT:
        raise InputError(f"{path}: #include is circular or exceeds the limit of {MAX_CONFIG_FILE_COUNT} files")
    for line_number, line in enumerate(read_text(path, MAX_CONFIG_BYTES).splitlines(), 1):
        line, position = line.strip(), 0
        while setting := SETTING_PATTERN.match(line, position):
            yield (setting[1] or "").upper(), setting[2].upper(), setting[3].strip("\"'").upper()
            position = setting.end()
        if include := INCLUDE_PATTERN.match(line, position):
            yield from _parse_settings(_resolve_include(path, "".join(include.groups(""))), opened_paths)
        elif line[position : position + 1] not in ("", "#"):
            raise InputError(f"{path}: line {line_number} is not an HCopy setting of the form NAME = VALUE")


def _parse_number(name: str, value: str) -> float:
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(E[-+]?\d+)?", value) or not math.isfinite(float(value)):
        raise ValueError(f"{name} must be a finite number, got {value[:30]!r}")
    return float(value)


def _validate_setting(name: str, value: str, model_kind: str, sample_rate: int, cepstrum_count: int) -> None:
    """Raise `ValueError` if HCopy's features under this setting would differ from ours."""
    if name in FIXED_SETTINGS:
        expected = FIXED_SETTINGS[name]
        actual = {"TRUE": "T", "FALSE": "F"}.get(value, value) if isinstance(expected, str) else None
        if (actual or _parse_number(name, value)) != expected:
            raise ValueError(f"{name} = {value[:30]} is not supported, only {name} = {expected}")
    elif name == "SOURCERATE":
        period, expected_period = _parse_number(name, value), HTK_UNITS_PER_SECOND / sample_rate
        if period and not math.isclose(period, expected_period, rel_tol=1e-4):  # 0 selects the audio header's rate
            raise ValueError(f"SOURCERATE = {value}, but a sample rate of {sample_rate} Hz is {expected_period:g}")
    elif name == "NUMCEPS":
        if _parse_number(name, value) != cepstrum_count:
            raise ValueError(f"NUMCEPS = {value}, but the models have {cepstrum_count} cepstral coefficients")
    elif name == "TARGETKIND":  # HTK's tools add or drop deltas and c0 when they load a parameter file
        base_kind, *qualifiers = value.split("_")
        if base_kind != model_kind.split("_")[0] or set(qualifiers) - set("DAT0CK") != {"E"}:
            raise ValueError(f"TARGETKIND = {value[:30]} does not produce the models' features, {model_kind}")
    elif name not in FOLLOWED_SETTINGS and name not in NEUTRAL_SETTINGS:
        raise ValueError(f"the setting {name[:30]} is not supported; remove it if it has no effect on the features")


def read_hcopy_config(path: Location, feature_type: str, sample_rate: int, cepstrum_count: int) -> dict[str, Any]:
    """Return the feature settings that reproduce the HCopy configuration at `path`, or raise `InputError`.

    `feature_type` ("mfcc" or "lpcc"), `sample_rate` (Hz) and `cepstrum_count` describe the models, and the
    configuration must agree with them. The keys are `hop_ms`, `window_ms`, `preemphasis`, and `channels` or `order`.
    """
    entries = list(_parse_settings(Path(path), []))
    settings = {"NUMCEPS": "12"}
    for selected_module in ("", "HPARM"):  # the feature module's own setting overrides a global one
        settings |= {name: value for module, name, value in entries if module == selected_module}
    input_settings = [(name, value) for module, name, value in entries if module in ("HCOPY", "HWAVE")]
    try:
        if "TARGETRATE" not in settings:
            raise ValueError("does not set TARGETRATE, which an HCopy configuration requires")
        if sample_rate <= 0:
            raise ValueError(f"the sample rate must be positive, got {sample_rate}")
        for name, value in [*settings.items(), *input_settings]:
            _validate_setting(name, value, PARAMETER_KINDS[feature_type], sample_rate, cepstrum_count)
        return {
            key: type(unit)(_parse_number(name, settings.get(name, default)) / unit)
            for name, (key, unit, default) in FOLLOWED_SETTINGS.items()
            if key != ("order" if feature_type == "mfcc" else "channels")
        }
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def read_min_silence_ms(path: Location) -> float | None:
    """Return the value that `write_hcopy_config` recorded at `path`, or None, since HTK scores digital silence too."""
    comment = SILENCE_COMMENT_PATTERN.search(read_text(Path(path), MAX_CONFIG_BYTES))
    return float(comment[1]) if comment else None


def write_hcopy_config(path: Location, feature_settings: Mapping[str, Any], cepstrum_count: int) -> None:
    """Write the configuration under which HCopy computes the features that `feature_settings` describe.

    `feature_settings` has `type`, `sample_rate` and the keys that `read_hcopy_config` returns.
    """
    settings = {
        "SOURCEFORMAT": "WAV",
        "TARGETKIND": PARAMETER_KINDS[feature_settings["type"]],
        "NUMCEPS": cepstrum_count,
    }
    for name, (key, unit, _) in FOLLOWED_SETTINGS.items():
        if key in feature_settings:
            settings[name] = unit * feature_settings[key]
    lines = [f"# for audio at {feature_settings['sample_rate']} Hz"]
    if min_silence_ms := feature_settings.get("min_silence_ms"):
        lines.append(f"# gender_torch: min_silence_ms = {min_silence_ms}")
    files.write(path, "\n".join([*lines, *(f"{name} = {value}" for name, value in settings.items()), ""]))
