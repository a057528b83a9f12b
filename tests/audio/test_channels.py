"""Talker detection, crosstalk gating and the surround downmix, on mixtures of speech."""

import csv
import io
import tracemalloc

import numpy as np
import pytest
import soundfile

from gender_torch.audio import Stream, TalkerDetector, from_array, read, resample
from tests.support.mixtures import (
    SAMPLE_RATE,
    add_reverberation,
    build_call,
    delay_samples,
    generate_chords,
    generate_noise,
    load_speech,
    normalize_level,
    stack_channels,
)


def detect_talkers(channels, sample_rate=SAMPLE_RATE):
    from_array(channels, sample_rate, talker_detector=(detector := TalkerDetector()))
    return detector.get_talker_channels()


def detect_talker_indices(channels, sample_rate=SAMPLE_RATE):
    return [channel.channel_index for channel in detect_talkers(channels, sample_rate)]


ORDINARY_STEREO = {
    "dual_mono": lambda x: (x, x),
    "inverted": lambda x: (x, -x),
    "panned": lambda x: (0.1 * x, x),
    "delayed": lambda x: (x, delay_samples(x, 0.016)),
    "echo": lambda x: (x, 0.5 * delay_samples(x, 0.3)),
    "spaced_microphones": lambda x: (add_reverberation(x, 1), add_reverberation(x, 2)),
    "near_and_far": lambda x: (x, 0.2 * add_reverberation(x, 1)),
    "silent_channel": lambda x: (0 * x, x),
    "noise_channel": lambda x: (x, generate_noise(len(x))),
    "noise_bursts": lambda x: (x, generate_noise(len(x)) * (np.arange(len(x)) // 4000 % 2)),
    "stereo_music": lambda x: (x + generate_chords(len(x), 1), x + generate_chords(len(x), 2)),
    "music_only": lambda x: (generate_chords(len(x), 1), generate_chords(len(x), 2)),
}


@pytest.mark.parametrize("mix", ORDINARY_STEREO)
def test_ordinary_stereo_has_no_talker_channels(mix):
    speech = np.concatenate([load_speech("female"), load_speech("male")])
    assert detect_talkers(stack_channels(*ORDINARY_STEREO[mix](speech))) == []


def test_partly_panned_talkers_are_ordinary_stereo():
    assert detect_talkers(build_call(load_speech("female"), load_speech("male"), 0.6)) == []


@pytest.mark.parametrize("sample_count", [1, 100, 600, SAMPLE_RATE])
def test_short_or_mono_input_has_no_talker_channels(sample_count):
    samples = load_speech("male")[:sample_count]
    assert detect_talkers(samples) == detect_talkers(np.tile(samples, (6, 1)).T) == []


@pytest.mark.parametrize(("gain", "seconds"), [(0, 0), (0.03, 0), (0.25, 0), (0.1, 0.2)])
def test_call_is_split_into_talkers_without_crosstalk(gain, seconds):
    female, male = load_speech("female"), load_speech("male")
    call, clean_call = build_call(female, male, gain, seconds), build_call(female, male, 0, seconds)
    talkers = detect_talkers(call)
    assert [talker.channel_index for talker in talkers] == [0, 1]
    for talker, expected in zip(talkers, clean_call, strict=True):
        error = from_array(call, SAMPLE_RATE, channel=talker).samples - expected
        assert error.std() <= 0.1 * expected.std()
        assert error[expected == 0].std() <= 0.1 * gain * expected.std()


@pytest.mark.parametrize("sample_rate", [8000, 11025, 44100])
def test_detection_works_at_any_sample_rate(sample_rate):
    call = build_call(load_speech("female"), load_speech("male"), 0.1)
    assert detect_talker_indices([resample(channel, SAMPLE_RATE, sample_rate) for channel in call], sample_rate) == [
        0,
        1,
    ]


@pytest.mark.parametrize("clip_count", [2, 4, 6])
def test_simultaneous_clips_are_different_talkers_at_any_level(clip_count):
    voices = [(label, rate) for rate in (16000, 13500, 19000) for label in ("female", "male")][:clip_count]
    clips = [resample(load_speech(label), SAMPLE_RATE, rate)[rate // 2 :][:40_000] for label, rate in voices]
    batch = stack_channels(0.1 * clips[0], *clips[1:])
    talkers = detect_talkers(batch)
    assert [talker.channel_index for talker in talkers] == list(range(clip_count))
    assert np.array_equal(from_array(batch, SAMPLE_RATE, channel=talkers[0]).samples, batch[0])


def test_batch_that_resembles_surround_has_talker_channels():
    voices = [(label, rate) for rate in (16000, 13500, 19000) for label in ("female", "male")]
    clips = [resample(load_speech(label), SAMPLE_RATE, rate)[rate // 2 :][:40_000] for label, rate in voices]
    clips[3] = generate_noise(40_000)  # in the position of the LFE channel
    assert detect_talker_indices(stack_channels(*clips)) == [0, 1, 2, 4, 5]


def detect_batch_indices(*channels):
    from_array(stack_channels(*channels), SAMPLE_RATE, talker_detector=(detector := TalkerDetector(may_be_batch=True)))
    return [channel.channel_index for channel in detector.get_talker_channels()]


@pytest.mark.parametrize(
    "mix",
    ["dual_mono", "inverted", "panned", "delayed", "echo", "spaced_microphones", "silent_channel", "stereo_music"],
)
def test_short_stereo_is_not_a_batch(mix):
    assert detect_batch_indices(*ORDINARY_STEREO[mix](load_speech("female")[:SAMPLE_RATE])) == []


def test_batch_omits_silent_rows_and_delayed_copies():
    female, male = (load_speech(label)[8000:16000] for label in ("female", "male"))
    assert detect_batch_indices(0 * male, 0.5 * delay_samples(male, 0.01), 0.01 * female, male) == [2, 3]


def test_duplicate_and_silent_channels_are_not_talkers():
    female, male = build_call(load_speech("female"), load_speech("male"))
    assert detect_talker_indices(stack_channels(0.5 * female, female, 0 * male, male)) == [1, 3]


def test_late_second_talker_is_found_in_bounded_memory(tmp_path):
    call = build_call(np.resize(load_speech("female"), 300 * SAMPLE_RATE), load_speech("male")[: 3 * SAMPLE_RATE], 0.05)
    soundfile.write(tmp_path / "call.wav", call.T, SAMPLE_RATE)
    tracemalloc.start()
    with Stream(tmp_path / "call.wav", talker_detector=(detector := TalkerDetector())) as stream:
        assert sum(map(len, stream)) == call.shape[1]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [talker.channel_index for talker in detector.get_talker_channels()] == [0, 1]
    assert peak_bytes < call.nbytes / 4


def test_recording_whose_channel_count_changes_has_no_talker_channels():
    file = io.BytesIO()
    for samples in (build_call(load_speech("female"), load_speech("male")).T, load_speech("male")):
        soundfile.write(part := io.BytesIO(), samples, SAMPLE_RATE, format="WAV")
        file.write(part.getvalue())
    read(file, talker_detector=(detector := TalkerDetector()))
    assert detector.get_talker_channels() == []


def test_real_speech_is_classified_correctly(shared):
    with open(shared / "speech/speech.csv") as file:
        paths = [shared / "speech" / row["path"] for row in csv.DictReader(file)][::75]
    clips = [normalize_level(read(path, SAMPLE_RATE).samples) for path in paths]
    for first, second in zip(clips[:10], clips[10:], strict=False):
        assert detect_talker_indices(build_call(first, second, 0.1)) == [0, 1]
        for mix in ORDINARY_STEREO.values():
            assert detect_talkers(stack_channels(*mix(first))) == []


@pytest.mark.parametrize("channel_count", [3, 6, 8])
def test_surround_downmix_is_the_center_dialogue(channel_count):
    speech = load_speech("female")
    channels = stack_channels(*(2 * generate_chords(len(speech), seed) for seed in range(channel_count)))
    channels[2] = speech
    assert np.array_equal(from_array(channels, SAMPLE_RATE).samples, channels[2])


def test_surround_with_vocals_around_the_dialogue_has_no_talker_channels():
    dialogue, vocals = load_speech("female"), load_speech("male")
    assert detect_talkers(stack_channels(vocals, vocals, dialogue, 0 * vocals, vocals / 3, vocals / 3)) == []


@pytest.mark.parametrize("center_gain", [0, 0.3])
def test_surround_downmix_follows_dialogue_to_the_side_channels(center_gain):
    center, sides = build_call(load_speech("female"), load_speech("male"))
    center = center + center_gain * generate_chords(len(center), 0)
    downmix = from_array(stack_channels(sides, sides, center, *[0 * sides] * 3), SAMPLE_RATE).samples
    assert downmix @ sides / (sides @ sides) > 0.6
