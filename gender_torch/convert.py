"""Models and features to and from HTK: `python -m gender_torch.convert from-htk|to-htk|features ...`."""

import argparse
import os
import sys
from collections.abc import Sequence

from gender_torch import files
from gender_torch.cli.exit_status import handle_cli_errors
from gender_torch.cli.options import COMMANDS
from gender_torch.cli.protection import check_outputs
from gender_torch.errors import InputError, OverwriteError


@handle_cli_errors
def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("gender-torch convert", description=COMMANDS["convert"])
    subparsers = parser.add_subparsers(dest="conversion", required=True)
    import_parser = subparsers.add_parser("from-htk", help="two HTK model definitions to a model file")
    import_parser.add_argument("female")
    import_parser.add_argument("male")
    import_parser.add_argument("--sample-rate", type=int, required=True, help="of their training audio, in Hz")
    import_parser.add_argument("--config", required=True, help="HCopy's configuration for their features")
    import_parser.set_defaults(convert=_import_model)
    export_parser = subparsers.add_parser("to-htk", help="a model to a directory of HTK definitions, with hcopy.cfg")
    export_parser.add_argument("model", metavar="RUN_OR_FILE")
    export_parser.set_defaults(convert=_export_model)
    feature_parser = subparsers.add_parser("features", help="a recording to an HTK file of MFCC_E_D, at its own rate")
    feature_parser.add_argument("recording")
    feature_parser.set_defaults(convert=_export_features)
    for subparser in (import_parser, export_parser, feature_parser):
        subparser.add_argument("--output", "-o", required=True)
    for subparser in (import_parser, export_parser):
        subparser.add_argument("--overwrite", action="store_true", help="replace existing files, but never an input")
    options = parser.parse_args(arguments)
    options.convert(options)
    return 0


def _import_model(options: argparse.Namespace) -> None:
    check_outputs([options.output], [options.female, options.male, options.config], is_model=True)
    _check_absent([options.output], options.overwrite)

    from gender_torch import htk
    from gender_torch.models.serialization import save_model

    save_model(htk.import_models(options.female, options.male, options.sample_rate, options.config), options.output)


def _export_model(options: argparse.Namespace) -> None:
    from gender_torch import htk
    from gender_torch.models.serialization import load_classifier

    model = load_classifier(options.model)
    output_paths = [os.path.join(options.output, name) for name in (*model.labels, "hcopy.cfg")]
    _check_absent(output_paths, options.overwrite)
    with files.create_directory(options.output):
        check_outputs(output_paths, [options.model])
        htk.export_models(model, options.output)


def _export_features(options: argparse.Namespace) -> None:
    check_outputs([options.output], [options.recording])

    import torch

    from gender_torch import audio, htk
    from gender_torch.features.cepstra import MFCC

    recording = audio.read(options.recording)
    values, _ = (mfcc := MFCC(recording.sample_rate)).packed([torch.from_numpy(recording.samples)])
    if not len(values):
        raise InputError(f"{options.recording}: shorter than one frame")
    htk.write_features(options.output, values, mfcc.hop / mfcc.sample_rate)


def _check_absent(paths: Sequence[str], overwrite: bool) -> None:
    for path in paths:
        if os.path.lexists(path) and not overwrite:
            raise OverwriteError(f"{path}: exists already; --overwrite replaces it")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
