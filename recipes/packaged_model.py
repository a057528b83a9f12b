"""Gather the packaged model's training data, and train it. Needs Debian's apt-get, pip and the extra `whisper`."""

import argparse
import csv
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import safetensors.torch
import torch
from omegaconf import OmegaConf

from gender_torch import LABELS, corpora, files
from gender_torch.escaping import format_csv_row
from gender_torch.inference.recognizer import Recognizer
from gender_torch.models.classifier import SequenceClassifier
from gender_torch.models.config import RefinerConfig
from gender_torch.models.quantization import quantize_weights
from gender_torch.models.refiner import Refiner
from gender_torch.models.serialization import MODEL_FILE_NAME, load_classifier, save_model
from gender_torch.training.config import ExperimentConfig
from gender_torch.training.dataset import select_utterances, split_corpus
from gender_torch.training.recognizers import set_calibration
from gender_torch.training.run_directory import CONFIG_FILE
from gender_torch.training.trainers.hybrid import read_probability
from recipes.debian_sounds import extract_sounds, write_excerpt
from recipes.refiner import train_refiner
from recipes.teacher_labels import Row, compute_soft_labels, label_speakers

SILERO_REQUIREMENT, SILERO_WEIGHTS = "silero-vad==6.3", "silero_vad/data/silero_vad_16k.safetensors"
COLUMNS = ("path", "speaker", "gender", "corpus", "split")
MIN_TEACHER_AGREEMENT = 0.5  # the mean probability of a calibration speaker's label
# Recorded songs are so scarce that the manifest's few are all kept for development.
DIRECTORY_BY_KIND = {
    ("music", "train"): "music",
    ("noise", "train"): "noise",
    ("singing", "train"): "development/songs",
}


def read_rows(manifest_path: Path) -> list[Row]:
    """Return the rows of `manifest_path`, with absolute paths."""
    with manifest_path.open(newline="", encoding="utf-8") as file:
        return [row | {"path": str(manifest_path.resolve().parent / row["path"])} for row in csv.DictReader(file)]


def gather_sounds(non_speech_rows: list[Row], unlabelled_rows: list[Row], directory: Path) -> None:
    """Write the sounds of the Debian packages and of the manifests' rows under `directory`."""
    extract_sounds(directory)
    names = [DIRECTORY_BY_KIND.get((row["kind"], row["split"]), f"test/{row['kind']}") for row in non_speech_rows]
    names += [f"speech/{row['corpus']}-{index % 2}" for index, row in enumerate(unlabelled_rows)]  # twice the weight
    for index, (name, row) in enumerate(zip(names, non_speech_rows + unlabelled_rows, strict=True)):
        write_excerpt(Path(row["path"]), directory / name / f"{row['corpus']}-{index}.flac", 60)


def fetch_silero_weights(directory: Path) -> Path:
    """Return the path of silero-vad's weights under `directory`, after taking them from its wheel if necessary."""
    if not (directory / SILERO_WEIGHTS).exists():
        with tempfile.TemporaryDirectory() as name:
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "--no-deps", "-d", name, SILERO_REQUIREMENT], check=True
            )
            with zipfile.ZipFile(next(Path(name).glob("*.whl"))) as wheel:
                wheel.extract(SILERO_WEIGHTS, directory)
    return directory / SILERO_WEIGHTS


def write_manifest(labelled_rows: list[Row], unlabelled_rows: list[Row], path: Path) -> None:
    """Write `labelled_rows`, and those `unlabelled_rows` that the teacher labels, with soft labels."""
    labels = label_speakers(labelled_rows, unlabelled_rows)
    print(f"The teacher labelled {len(labels)} of {len({row['speaker'] for row in unlabelled_rows})} speakers.")
    rows = labelled_rows + [
        row | {"gender": labels[row["speaker"]]} for row in unlabelled_rows if row["speaker"] in labels
    ]
    lines = [format_csv_row([*COLUMNS, "p_female"])]
    for row, probability in zip(rows, compute_soft_labels(rows), strict=True):
        lines.append(format_csv_row([*map(row.get, COLUMNS), f"{probability:.4f}"]))
    files.write(path, "".join(lines).encode())


def calibrate_model(model: SequenceClassifier, utterances: Sequence[corpora.Utterance]) -> None:
    """Fit `model.calibration` to the speakers of `utterances`, except those whose label the teacher contradicts.

    A few wrong labels would make every probability too cautious.
    """
    agreements = defaultdict(list)
    for utterance in utterances:
        p_female = read_probability(utterance, "p_female")
        agreements[utterance.speaker].append(p_female if utterance.reference_label == LABELS[0] else 1 - p_female)
    excluded = {speaker for speaker, values in agreements.items() if fmean(values) < MIN_TEACHER_AGREEMENT}
    print(f"Calibrating on {len(agreements) - len(excluded)} speakers, without {sorted(excluded, key=str)}.")
    results = Recognizer(model).run_inference(x for x in utterances if x.speaker not in excluded)
    set_calibration(model, [result.scores for result in results])


def read_run_splits(run: Path) -> tuple[ExperimentConfig, corpora.Splits]:
    """Return the config of the run directory `run`, and the splits that it was trained with."""
    config = ExperimentConfig.from_settings(OmegaConf.to_container(OmegaConf.load(run / CONFIG_FILE), resolve=True))
    corpus = corpora.read_corpus(config.data.path, label=config.data.label)
    return config, split_corpus(config, select_utterances(config, corpus))


def add_refiner(run: Path, work: Path, step_count: int) -> SequenceClassifier:
    """Return the model of `run` with a refiner, whose float weights are kept in `work`, and a new calibration."""
    model, config, weights_path = load_classifier(run), RefinerConfig(), work / "refiner.safetensors"
    run_config, splits = read_run_splits(run)
    if not weights_path.exists():
        network = train_refiner(
            config, splits.train, work / "sounds", step_count, run_config.optimization.duration_exponent
        )
        files.write(weights_path, safetensors.torch.save(network.state_dict()))
    refiner = Refiner(config, model.features.hop)
    refiner.network.load_state_dict(quantize_weights(safetensors.torch.load_file(weights_path)))
    model.set_refiner(refiner)
    calibrate_model(model, splits.dev)
    return model


def main() -> int:
    parser = argparse.ArgumentParser("python -m recipes.packaged_model", description=__doc__)
    parser.add_argument(
        "--speech", type=Path, nargs="+", required=True, metavar="CSV", help="path, speaker, gender, corpus, split"
    )
    parser.add_argument("--non-speech", type=Path, required=True, metavar="CSV", help="path, kind, corpus, split")
    parser.add_argument("--work", type=Path, required=True, help="receives the data, and model.safetensors")
    parser.add_argument("--set", nargs="+", default=[], metavar="SETTING=VALUE", help="passed to gender-torch train")
    parser.add_argument("--refiner-steps", type=int, default=6000, metavar="COUNT")
    options = parser.parse_args()
    sounds, manifest_path = options.work / "sounds", options.work / "speech.csv"
    sounds.mkdir(parents=True, exist_ok=True)
    if not manifest_path.exists():
        rows = [row for path in options.speech for row in read_rows(path) if row["split"] == "train"]
        unlabelled_rows = [row for row in rows if not row["gender"]]
        gather_sounds(read_rows(options.non_speech), unlabelled_rows, sounds)
        write_manifest([row for row in rows if row["gender"]], unlabelled_rows, manifest_path)
    settings = [f"detector.{name}={sounds / name}" for name in ("music", "noise", "songs", "speech")]
    settings += [f"detector.teacher={fetch_silero_weights(options.work)}", f"data.path={manifest_path}", *options.set]
    first_run, second_run = options.work / "first_phase", options.work / "second_phase"
    for phase in (
        ["experiment=packaged", f"hydra.run.dir={first_run}"],
        ["experiment=packaged_distillation", f"hydra.run.dir={second_run}", f"model.init={first_run}"],
    ):
        if status := subprocess.run([sys.executable, "-m", "gender_torch.train", *phase, *settings]).returncode:
            return status
    torch.set_flush_denormal(True)  # denormal gradients make a step several times slower
    model = add_refiner(second_run, options.work, options.refiner_steps)
    save_model(model, options.work / MODEL_FILE_NAME)
    return 0


if __name__ == "__main__":
    sys.exit(main())
