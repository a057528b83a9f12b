"""Sources in memory, padded batches, and recordings with several channels."""

import io
import tempfile

import numpy as np
import pytest
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

import gender_torch
from gender_torch import audio, corpora
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError
from tests.support.mixtures import SAMPLE_RATE, build_call, delay_samples, generate_chords, load_speech, stack_channels


@pytest.fixture(scope="module")
def model():
    return gender_torch.load(device="cpu")


@pytest.fixture(scope="module")
def clips():
    return [load_speech(label) for label in gender_torch.LABELS]


def write_channels(path, channels):
    soundfile.write(path, channels.T, SAMPLE_RATE, "FLOAT")
    return str(path)


@pytest.mark.parametrize("crosstalk_gain", [0, 0.1])
def test_each_talker_of_a_call_is_scored(model, clips, tmp_path, crosstalk_gain):
    channels = build_call(*clips, crosstalk_gain)
    path = write_channels(tmp_path / "call.wav", channels)
    female, male = model.predict(clips, SAMPLE_RATE)
    from_file, from_array = model.run_inference([path, channels], SAMPLE_RATE)
    assert from_file.scores.diagnostic.code == DiagnosticCode.MULTIPLE_TALKERS
    assert from_file.prediction.path == path and from_file.prediction.message
    assert from_file.prediction[3:5] == pytest.approx((female.female_seconds, male.male_seconds), abs=0.5)
    assert from_array.prediction[1:] == pytest.approx(from_file.prediction[1:], abs=1e-3)
    turns = model.segment(path)
    assert turns == from_file.turns == [turn for part in from_file.parts for turn in part.turns]
    speech_turns = [(turn.path, turn.label) for turn in turns if turn.label != "no_speech"]
    assert speech_turns == [(f"{path}#channel=0", "female"), (f"{path}#channel=1", "male")]
    assert model.predict(path, channel=1).message == ""


def test_ordinary_stereo_is_scored_as_its_downmix(model, clips):
    speech = np.concatenate(clips)
    for other_channel in (0.5 * speech, delay_samples(speech, 0.001), generate_chords(len(speech), 0)):
        channels = stack_channels(speech, other_channel)
        assert model.predict(channels, SAMPLE_RATE) == model.predict(*audio.from_array(channels, SAMPLE_RATE)[:2])


def test_downmix_is_kept_unless_two_channels_have_speech(model, clips, monkeypatch):
    channels = stack_channels(clips[0], 0.01 * generate_chords(len(clips[0]), 0))
    expected = model.predict(channels, SAMPLE_RATE)
    talkers = [audio.TalkerChannel(0), audio.TalkerChannel(1)]
    monkeypatch.setattr(audio.TalkerDetector, "get_talker_channels", lambda self: talkers)
    assert model.predict(channels, SAMPLE_RATE) == expected


def test_batch_passed_to_predict_is_not_downmixed_silently(model, clips):
    batch = torch.from_numpy(stack_channels(*(clip[start:][:32000] for start in (0, 32000) for clip in clips)))
    prediction = model.predict(batch, SAMPLE_RATE)
    assert prediction.message and min(prediction.female_seconds, prediction.male_seconds) > 2


@pytest.mark.parametrize("start", [30000, 48000])
def test_pairs_of_short_clips_are_scored_by_row(model, clips, start):
    batch = stack_channels(*(clip[start : start + 6000] for clip in clips))  # too short for the voicing test
    female, male = model.predict(list(batch), SAMPLE_RATE)
    (result,) = model.run_inference([batch], SAMPLE_RATE)
    assert [part.prediction[1:] for part in result.parts] == [female[1:], male[1:]]
    assert result.scores.diagnostic.code == DiagnosticCode.MULTIPLE_TALKERS


def test_span_that_overruns_the_audio_is_reported(model, clips, tmp_path):
    write_channels(tmp_path / "talk.wav", stack_channels(clips[0][: 2 * SAMPLE_RATE]))
    (tmp_path / "list.csv").write_text("path,start,end\ntalk.wav,1,2.05\ntalk.wav,0,1500\n")
    rounded, in_milliseconds = model.run_inference([tmp_path / "list.csv"])
    assert rounded.scores.diagnostic is None
    assert in_milliseconds.scores.diagnostic.code == DiagnosticCode.DECODER_WARNING
    notes = [corpora.read_utterance(result.scores.utterance).note for result in (rounded, in_milliseconds)]
    assert notes == ["", in_milliseconds.prediction.message]


def test_each_channel_is_a_recording(model, clips, tmp_path):
    channels = build_call(*clips)
    path = write_channels(tmp_path / "call.wav", channels)
    for source, name in [(path, path), ((tmp_path / "call.wav").read_bytes(), "<bytes>"), (channels, "<samples>")]:
        predictions = model.predict(source, SAMPLE_RATE, channel="each")
        assert [row[:2] for row in predictions] == [(f"{name}#channel=0", "female"), (f"{name}#channel=1", "male")]
    assert [row.path for row in model.predict(clips[0], SAMPLE_RATE, channel="each")] == ["<samples>#channel=0"]
    assert [row[:2] for row in model.predict("absent.wav", channel="each")] == [("absent.wav", "error")]
    for channel in ("both", True):
        with pytest.raises(InputError, match="channel"):
            model.predict(path, channel=channel)


@pytest.mark.parametrize("channel", [None, 0, "each"])
def test_manifest_rows_select_their_channel_and_report_a_blank_path(model, clips, tmp_path, channel):
    write_channels(tmp_path / "call.wav", build_call(*clips))
    (tmp_path / "list.csv").write_text("path,channel\ncall.wav,1\n,1\ncall.wav,0\n")
    predictions = model.predict(tmp_path / "list.csv", channel=channel)
    assert [(row.label, row.message) for row in predictions] == [("male", ""), ("error", "no path"), ("female", "")]


@pytest.mark.parametrize("open_file", [io.BytesIO, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_file_object_is_read_from_its_beginning(model, clips, open_file):
    with open_file() as file:
        soundfile.write(file, clips[0], SAMPLE_RATE, format="WAV")
        file.seek(0, io.SEEK_END)
        assert [model.predict(file).label, *(row.label for row in model.predict([file, file]))] == ["female"] * 3


def test_hugging_face_audio_is_a_source(model, clips, tmp_path):
    path = write_channels(tmp_path / "a.wav", clips[0])
    decoded = {"path": "a.wav", "array": clips[0], "sampling_rate": SAMPLE_RATE}
    expected = model.predict(clips[0], SAMPLE_RATE)
    assert model.predict(decoded) == model.predict([decoded], 8000)[0] == expected
    assert model.segment(decoded) == model.segment(clips[0], SAMPLE_RATE)
    for encoded in ({"path": path, "bytes": None}, {"path": "a.wav", "bytes": (tmp_path / "a.wav").read_bytes()}):
        assert model.predict(encoded)[1:] == expected[1:]


@pytest.mark.parametrize("source", [{}, {"a.wav": "female"}, {"audio": {}}, {"array": [0.0]}])
def test_keys_of_a_mapping_are_not_paths(model, source):
    with pytest.raises(InputError, match="sampling_rate"):
        model.predict(source, SAMPLE_RATE)


def test_turns_name_their_clip(model, clips):
    soundfile.write(file := io.BytesIO(), clips[0], SAMPLE_RATE, format="WAV")
    turns = model.segment([*clips, file], SAMPLE_RATE)
    labels = {turn.path: turn.label for turn in turns if turn.label != "no_speech"}
    assert labels == {"<samples 0>": "female", "<samples 1>": "male", "<bytes 2>": "female"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("sample_rate", [8000, 44100])
def test_predict_batch_equals_predict(model, clips, sample_rate, device):
    rows = [torch.from_numpy(audio.resample(clip, SAMPLE_RATE, sample_rate)) for clip in (*clips, clips[0][:40000])]
    rows += [rows[0][:10], rows[0][:0]]
    batch, lengths = pad_sequence(rows, True, torch.nan).to(device), torch.tensor([len(row) for row in rows]).to(device)
    expected = model.predict(rows, sample_rate)
    assert [row.label for row in expected] == ["female", "male", "female", "error", "error"]
    assert model.predict_batch(batch, lengths, sample_rate) == expected
    assert model.predict_batch(batch[:, None], lengths.tolist(), torch.full_like(lengths, sample_rate)) == expected


@pytest.mark.parametrize("lengths", [[1.0, 0.5], [8000], [8000, 8001], [8000, -1], 8000])
def test_invalid_lengths_are_rejected(model, lengths):
    with pytest.raises(InputError, match="lengths"):
        model.predict_batch(torch.zeros(2, 8000), torch.tensor(lengths), 8000)


def test_forward_requires_the_sample_rate_and_resamples(model, clips):
    def compute_scores(sample_rate):
        rows = [torch.from_numpy(audio.resample(clip, SAMPLE_RATE, sample_rate)) for clip in clips]
        return model(pad_sequence(rows, True, 1), torch.tensor([len(row) for row in rows]), sample_rate)

    assert compute_scores(SAMPLE_RATE).argmax(1).tolist() == [0, 1]
    torch.testing.assert_close(compute_scores(SAMPLE_RATE), compute_scores(model.sample_rate), rtol=1e-3, atol=0.1)
    with pytest.raises(InputError, match="sample_rate"):
        model(torch.zeros(1, 8000), torch.tensor([8000]))
