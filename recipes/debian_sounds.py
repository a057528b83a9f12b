"""Extracts music, songs, noise and speech from Debian packages, as 16 kHz FLAC files. Needs apt-get and dpkg-deb."""

import re
import subprocess
import tempfile
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import soundfile

from gender_torch import audio

SAMPLE_RATE = 16000
EXTENSIONS = {".ogg", ".wav", ".flac", ".mp3", ".opus"}
MUSIC = r"/(music|bgm)/"
# For each package, the first pattern that a path matches gives its directory.
RULES: dict[str, list[tuple[str, str | None]]] = {
    "asterisk-core-sounds-es-wav": [("silence|beep|tone|monkeys", None), ("", "speech/asterisk")],
    "colobot-common-sounds": [(MUSIC, "music"), ("", "noise")],
    "extremetuxracer-data": [(MUSIC, "development/music"), ("", "development/noise")],
    "fillets-ng-data": [("/music/rybky", "music")],
    "fillets-ng-data-cs": [("", "speech/fillets-cs")],
    "fillets-ng-data-nl": [("", "speech/fillets-nl")],
    "freedroidrpg-data": [(MUSIC, "music")],
    "hedgewars-data": [
        (MUSIC, "music"),
        ("/voices/(Singer|Robot)|/(ow|ooff|jump|laugh|hmm|firepunch)", None),
        ("/voices/", "speech/hedgewars"),
    ],
    "klettres-data": [("/syllab/", "speech/klettres")],
    "ktuberling-data": [("", "speech/ktuberling")],
    "lincity-ng-data": [
        (MUSIC, "development/music"),
        ("Market|Cricket|Commune|Residential|School|Shanty|Univ", None),
        ("", "development/noise"),
    ],
    "lmms-common": [("/(instruments|basses|stringsnpads|latin|beats|bassloops)/", "music")],
    "lugaru-data": [("/Music", "music"), ("", "noise")],
    "marsshooter-data": [(MUSIC, "songs")],
    "megaglest-data": [
        ("music", "music"),
        (r"(ack|sel|select)\d*\.(?<!attack\d\.)", None),
        ("tilesets|water|die|hit|walk|build|sheep|mine|fall|bee|wolf", "noise"),
    ],
    "neverball-common": [(MUSIC, "music")],
    "nexuiz-music": [("", "music")],
    "planetblupi-music-ogg": [("", "music")],
    "scratch": [
        ("/(Sing|Oooo|Hey|Doy)", "songs"),
        ("/Vocals/|Party", None),
        ("/(Music Loops|Instruments)/", "music"),
        ("", "noise"),
    ],
    "sonic-pi-samples": [
        ("/(loop|guit|bass|ambi_(choir|piano))", "music"),
        ("/(perc|misc|ambi|elec|vinyl|glitch|mehackit)", "noise"),
    ],
    "starfighter-data": [(MUSIC, "music"), ("", "noise")],
    "supertux-data": [(MUSIC, "music"), ("/sounds/", "noise")],
    "tuxpaint-stamps-default": [
        ("_desc", "speech/tuxpaint"),
        ("/music/", "music"),
        ("/(animals|household|vehicles|naturalforces|faces)/", "noise"),
    ],
    "ufoai-music": [("", "music")],
    "ufoai-sound": [("/(ambience|aliens|footsteps|doors|weapons|civilians|soldiers)/", "noise")],
    "warzone2100-music": [("", "development/music")],
}
MAX_SPEECH_FILE_COUNT = 300  # from one package
EXCERPT_SECONDS = {"music": 30, "songs": 150, "noise": 10, "speech": 6}  # taken from the middle of a file
MIN_SECONDS = 0.25


def extract_sounds(directory: Path) -> None:
    """Write the sounds of `RULES` under `directory`. Packages that an earlier call finished are skipped."""
    for package, rules in RULES.items():
        if (marker := directory / f"{package}.copyright").exists():
            continue
        with tempfile.TemporaryDirectory() as temporary_name:
            root = _unpack_package(package, Path(temporary_name))
            paths_by_name = defaultdict(list)
            for path in sorted(root.rglob("*")):
                matches = (name for pattern, name in rules if re.search(pattern, str(path.relative_to(root)), re.I))
                if path.suffix in EXTENSIONS and not path.is_symlink() and (name := next(matches, None)):
                    paths_by_name[name].append(path)
            for name, paths in paths_by_name.items():
                (kind,) = EXCERPT_SECONDS.keys() & name.split("/")
                for index, path in enumerate(paths[:: -(-len(paths) // MAX_SPEECH_FILE_COUNT)]):
                    write_excerpt(path, directory / name / f"{package}-{index}-{path.stem}.flac", EXCERPT_SECONDS[kind])
            marker.write_bytes(b"".join(path.read_bytes() for path in root.glob("usr/share/doc/*/copyright")))


def _unpack_package(package: str, directory: Path) -> Path:
    subprocess.run(["apt-get", "download", "-qq", package], cwd=directory, check=True)
    subprocess.run(["dpkg-deb", "--extract", *directory.glob("*.deb"), root := directory / "root"], check=True)
    for path in list(root.rglob("*.pk3")):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path.with_suffix(""))
    return root


def write_excerpt(source: Path, target: Path, seconds: float) -> None:
    """Write the middle `seconds` of `source` to `target`, unless it is unreadable, silent or very short."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        duration = soundfile.info(source).duration
        start = max(0, (duration - seconds) / 2)
        samples = audio.read(source, SAMPLE_RATE, start=start, end=min(duration, start + seconds)).samples
    except (audio.AudioError, soundfile.LibsndfileError) as error:
        print(f"skipped: {error}")
        return
    if len(samples) >= MIN_SECONDS * SAMPLE_RATE and (peak := np.abs(samples).max()):
        soundfile.write(target, 0.5 * samples / peak, SAMPLE_RATE)
