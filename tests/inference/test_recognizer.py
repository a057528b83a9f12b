import csv
import io
import itertools
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import torch

import gender_torch
from gender_torch import audio
from gender_torch.diagnostics import DiagnosticCode
from gender_torch.errors import InputError

CONTAINERS = [
    *(("wav", codec) for codec in ("pcm_s24le", "pcm_f32le", "pcm_mulaw", "pcm_alaw", "adpcm_ima_wav")),
    *[("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("ipod", "aac"), ("asf", "wmav2")],
    *[("aiff", "pcm_s16be"), ("au", "pcm_s16be"), ("caf", "pcm_s16be"), ("webm", "libopus"), ("mpegts", "mp2")],
]


@pytest.fixture(scope="module")
def model(run):
    return gender_torch.load(run, device="cpu")


@pytest.fixture(scope="module")
def clips(run):
    return sorted(run.glob("demo/*/aia.wav"))


@pytest.fixture(scope="module")
def voices(shared):
    """Real speech at 16 kHz, with its label: four training speakers of each gender."""
    with (shared / "speech/speech.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train" and row["corpus"] == "librispeech"]
    selected_rows = [
        row for label in gender_torch.LABELS for row in [r for r in rows if r["gender"] == label][::10][:4]
    ]
    return [(audio.read(shared / "speech" / row["path"], 16000, end=4).samples, row["gender"]) for row in selected_rows]


def is_same_prediction(one, other, tolerance=1e-5):
    return one[1:] == pytest.approx(other[1:], abs=tolerance)


def test_a_run_and_its_file_are_the_same_model(model, run, clips):
    assert gender_torch.load(str(run / "model.safetensors"), "cpu").predict(clips[0]) == model.predict(str(clips[0]))


def test_every_form_of_a_recording_gives_its_answer(model, clips):
    expected, content = model.predict(clips[0]), clips[0].read_bytes()
    integers, rate = soundfile.read(clips[0], dtype="int16")
    floats = integers / 32768
    stereo = np.stack([floats, floats], 1)
    arrays = [integers, integers.astype(np.int32) << 16, integers.tolist(), floats, floats.tolist(), stereo, stereo.T]
    tensors = [torch.tensor(integers)[None], torch.tensor(stereo), torch.tensor(stereo.T, requires_grad=True)]
    assert expected.label == "female"
    for source in (content, bytearray(content), io.BytesIO(content)):
        assert is_same_prediction(model.predict(source), expected)
    for source in arrays + tensors:
        assert is_same_prediction(model.predict(source, sample_rate=rate), expected)
    assert model.segment(floats, rate)[0][1:] == model.segment(clips[0])[0][1:]


def test_one_recording_gives_a_prediction_and_a_collection_a_list(model, run, clips, tmp_path):
    assert model.predict(clips[0], channel=0) == model.predict(clips[0])
    assert model.predict([clips[0]]) == [model.predict(clips[0])]
    assert model.predict([]) == []
    assert len(model.predict(clips[0].parent)) == 8
    assert len(model.predict(run / "demo/manifest.csv")) == len(list(run.glob("demo/*/*.wav")))
    assert [prediction.label for prediction in model.predict(tmp_path)] == ["error"]


def test_unreadable_source_is_an_error_row_in_predict_and_raises_in_segment(model):
    for source, cause in [("gone.wav", "no such file"), (b"text", "not audio"), (np.full(8000, np.nan), "NaN")]:
        prediction = model.predict(source, 8000)
        assert (prediction.label, cause in prediction.message) == ("error", True)
        with pytest.raises(InputError, match=cause):
            model.segment(source, 8000)
    with pytest.raises(InputError, match="sample_rate"):
        model.predict(np.zeros(8000))


def test_diagnostics_have_codes(model, clips):
    content = clips[0].read_bytes()
    sources = ["absent.wav", b"text", np.full(8000, np.nan), np.zeros(100), content[: len(content) // 2], content]
    *diagnostics, last = (result.scores.diagnostic for result in model.run_inference(sources, 8000))
    expected_codes = [*[DiagnosticCode.UNREADABLE] * 3, DiagnosticCode.TOO_SHORT, DiagnosticCode.DECODER_WARNING]
    assert ([diagnostic.code for diagnostic in diagnostics], last) == (expected_codes, None)


@pytest.mark.parametrize("jobs", [1, 2])
def test_an_infinite_iterable_is_read_lazily_even_if_it_reuses_its_buffer(model, clips, jobs):
    waveforms, buffer = [audio.read(clips[index], 16000).samples[:12000] for index in (0, -1)], np.zeros(12000, "f")
    read_count = 0

    def generate_clips():
        nonlocal read_count
        for read_count in itertools.count(1):
            buffer[:] = waveforms[read_count % 2]
            yield buffer

    predictions = model.predict(generate_clips(), 16000, jobs=jobs)
    assert read_count == 0
    assert [prediction.label for prediction in itertools.islice(predictions, 4)] == ["male", "female"] * 2
    assert read_count < 100


@pytest.mark.parametrize("samples", [np.zeros(9000), np.ones(9000), np.resize([1.0] * 40 + [-1.0] * 40, 9000)])
def test_silence_dc_and_a_square_wave_give_a_number_or_no_speech(model, samples):
    prediction = model.predict(samples, model.sample_rate)
    assert 0 <= prediction.p_female <= 1 if np.ptp(samples) else prediction.label == "no_speech"
    prediction = gender_torch.load().predict(samples, 8000)
    assert prediction.label == "no_speech" or 0 <= prediction.p_female <= 1


def test_an_answer_does_not_depend_on_the_batch(model, clips):
    sources = [*clips, "gone.wav", np.zeros(10), np.random.default_rng(0).normal(0, 0.1, 99 * 8000), *clips[::-1]]
    assert model.predict(sources, 8000, jobs=2) == [model.predict(source, 8000) for source in sources]


def test_the_packaged_models_answer_does_not_depend_on_the_batch(voices):
    model, waveforms = (
        gender_torch.load(),
        [samples[: len(samples) - 777 * index] for index, (samples, _) in enumerate(voices)],
    )
    for samples, prediction in zip(waveforms, model.predict(waveforms, 16000), strict=True):
        assert prediction.p_female is not None
        assert is_same_prediction(model.predict(samples, 16000), prediction)


@pytest.mark.parametrize(("container", "codec"), CONTAINERS)
def test_a_clip_has_the_same_label_in_every_container(voices, container, codec):
    model = gender_torch.load()
    for samples, label in (voices[0], voices[-1]):
        with av.open(file := io.BytesIO(), "w", container) as output:
            stream = output.add_stream(codec, 48000, layout="mono", bit_rate=64000)
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            output.mux([*stream.encode(frame), *stream.encode()])
        prediction = model.predict(file.getvalue())
        assert (prediction.label, prediction.message) == (label, "")


def test_two_real_voices_are_distinguished_in_one_recording(voices):
    (first, _), (last, _) = voices[0], voices[-1]
    turns = gender_torch.load().segment(np.concatenate([first, np.zeros(32000), last]), 16000)
    assert [turn.label for turn in turns if turn.end - turn.start > 1.5] == ["female", "no_speech", "male"]


def measure_peak_memory(function):
    """Bytes of Python objects and arrays. Tensors are not counted, and none outlives its batch."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_a_recordings_length(model, tmp_path):
    minute = np.random.default_rng(0).integers(-999, 999, 60 * 16000, np.int16)
    for minutes in (5, 20):
        soundfile.write(tmp_path / f"{minutes}.wav", np.tile(minute, minutes), 16000)
    short, long = (
        measure_peak_memory(lambda path=tmp_path / f"{minutes}.wav": model.segment(path)) for minutes in (5, 20)
    )
    assert long < 1.15 * short


def test_manifest_rows_are_not_retained(model, tmp_path):
    def measure_manifest_memory(count):
        (tmp_path / "list.csv").write_text("path\n" + "".join(f"{index}.wav\n" for index in range(count)))
        return measure_peak_memory(lambda: all(model.run_inference([tmp_path / "list.csv"], jobs=1)))

    assert (measure_manifest_memory(4000) - measure_manifest_memory(500)) / 3500 < 200  # bytes a row


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu(model, run, clips):
    on_device = gender_torch.load(run, "cuda").predict(clips)
    assert all(is_same_prediction(a, b, 1e-3) for a, b in zip(on_device, model.predict(clips), strict=True))
