"""Which columns of a manifest give the span, channel, speaker and split."""

import numpy as np
import pytest
import soundfile

from gender_torch.corpora import read_corpus, read_utterance, select
from gender_torch.errors import InputError


@pytest.fixture
def read_rows(tmp_path):
    """Read a manifest of `talk.wav` with the additional columns `header`."""

    def write_and_read(header, *rows):
        lines = [f"path,gender,{header}", *(f"talk.wav,f,{row}" for row in rows)]
        (tmp_path / "list.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_corpus(tmp_path / "list.csv").utterances

    return write_and_read


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("start,duration", "2,3"),
        ("start,stop", "2,5"),
        ("begin,end", "2,5"),
        ("onset,offset", "2,5"),
        ("onset,offset", "2.0E+00,5.0E+00"),
        ("onset,duration", "2,3"),
        ("offset,duration", "2,3"),
        ("offset,end,duration", "2,5,60"),
        ("offset,end,duration", "2,,3"),
        ("end,duration", "5,3"),
        ("from,to", "2,5"),
        ("tmin,tmax", "2,5"),
        ("t_start,t_end", "2,5"),
        ("start,length", "2,3"),
        ("start,end,duration", "2,5,60"),
        ("Start (sec),End (sec)", "2,5"),
        ("Begin Time (s),End Time (s)", "2,5"),
        ("segment_start,segment_end", "2,5"),
        ("start_offset,end_offset", "2,5"),
        ("startTimeMs,endTimeMs", "2000,5000"),
        ("Start [ms],Duration in milliseconds", "2000,3000"),
        ("start,duration_ms", "2,3000"),
        ("start_us,end_us", "2e6,5000000"),
        ("Start (min),End (min)", f"{2 / 60},{5 / 60}"),
        ("Start (mm:ss),End (mm:ss)", "0:02,0:05"),
        ("start,end", '"00:00:02,000","00:00:05,000"'),
        ("start,end", "2s,5000 ms"),
        ("start_sample,end_sample,sample_rate", "32000,80000,16000"),
        ("start_sec,end_sec,start_sample,end_sample", "2,5,32000,80000"),
        ("start,end,start_frame,vowel_onset", "2,5,200,2.5"),
        ("start_time,start_sec,end_sec", "2024-05-01 20:00,2,5"),
    ],
)
def test_span_columns_give_seconds(read_rows, header, row):
    (utterance,) = read_rows(header, row)
    assert (utterance.start, utterance.end) == pytest.approx((2, 5))


def test_sample_offsets_use_the_rate_of_the_file(read_rows, tmp_path):
    samples = np.linspace(-0.5, 0.5, 16000, dtype=np.float32)
    soundfile.write(tmp_path / "talk.wav", np.stack([samples, -samples], 1), 8000, "FLOAT")
    (utterance,) = read_rows("start_sample,end_sample,channel", "4000,12000,right")
    assert (utterance.start, utterance.end) == (0.5, 1.5)
    np.testing.assert_array_equal(read_utterance(utterance).samples, -samples[4000:12000])


def test_json_offset_is_the_end_even_in_an_object_without_onset(tmp_path):
    (tmp_path / "list.json").write_text('[{"path": "a.wav", "offset": 2}, {"path": "a.wav", "onset": 2, "offset": 5}]')
    utterances = read_corpus(tmp_path / "list.json", labelled=False).utterances
    assert [(row.start, row.end) for row in utterances] == [(None, 2), (2, 5)]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("channel", ["0", "1"]),
        ("Channel ID", ["0.0", "1.0"]),
        ("audio_channel", ["Left", "Right"]),
        ("chan", ["A", "B"]),
    ],
)
def test_channel_column_gives_one_utterance_per_channel(read_rows, header, rows):
    assert [row.channel for row in read_rows(header, *rows)] == [0, 1]


def test_channel_base_is_decided_beyond_the_sampled_rows(read_rows):
    rows = [f"{start},1" for start in range(300)]
    assert [row.channel for row in read_rows("start,channel", *rows, "0,2", "0,0")] == [1] * 300 + [2, 0]
    assert {row.channel for row in read_rows("start,channel", *rows, "301,BBC1")} == {None}
    with pytest.raises(InputError, match=r"`channel`.*one-based"):
        read_rows("start,channel", *rows, "0,2")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("channel", ["BBC1", "4"]),
        ("channel", ["101", "1"]),
        ("channel", ["mono", "stereo"]),
        ("channels,num_channels,tv_channel", ["2,2,1"]),
        ("start_date,end_date", ["20240501,2024-05-02"]),
        ("start_time,end_time", ["2024-05-01T20:00:00,2024-05-01T21:00:00"]),
        ("speaker_age,age_range,age_of_onset", ["31,30-39,12"]),
        ("duration,length", ["3.5,12"]),
        ("from,to,stop,onset", ["Leeds,York,p,str"]),
        ("segment,timestamp,trend,weekend", ["3,1714593600,2,1"]),
        ("category", ["train", "dog"]),
        ("fold,set,subset", ["1,A,ti20"]),
        ("partition", ["north"]),
    ],
)
def test_descriptive_columns_select_nothing(read_rows, header, rows):
    (utterance,) = read_rows(header, *rows)
    assert utterance[2:7] == (None,) * 5
    assert utterance.columns == dict(zip(header.split(","), rows[0].split(","), strict=True))


@pytest.mark.parametrize(
    ("header", "rows", "column"),
    [
        ("start_frame,end_frame", ["0,500"], "start_frame"),
        ("vad_start,vad_end", ["0.5,2"], "vad_start"),
        ("TC In,TC Out", ["00:00:00:00,00:00:05:00"], "tc_in"),
        ("audio_track", ["0", "1"], "audio_track"),
        ("time_in,time_out", ["0,5"], "time_in"),
        ("start,end_tc", ["0,00:00:05:12"], "end_tc"),
        ("start,n_frames", ["0,500"], "n_frames"),
        ("start,offset", ["2,5"], "offset"),
        ("t0,t1", ["2,5"], "t0"),
        ("in,out", ["0:02,0:05"], "in"),
        ("to", ["5"], "to"),
        ("span", ["0-5"], "span"),
        ("Time range", ["0:02 - 0:05"], "time_range"),
        ("segment", ['"[2.0, 5.0]"'], "segment"),
        ("start_ms,duration", ["2000,3"], "duration"),
        ("start_ms,end_ms", ['"1,500","2,500"'], "start_ms"),
        ("start_min,start_sec", ["1,30"], "start_min"),
        ("Start (mm.ss)", ["1.30"], "start_mm_ss"),
        ("start,stop,duration", ["0,48000,3.0"], "stop"),
        ("onset,offset", ["about 2,5"], "onset"),
        ("begin", ["2", "soon"], "begin"),
        ("start_frame", [""] * 200 + ["500"], "start_frame"),
        ("channel", ["1", "2"], "channel"),
        ("channel", ["ch0", "ch1"], "channel"),
        ("channel", ["0", "1", "both"], "channel"),
        ("channel", ["1", "2", "mix"], "channel"),
        ("call_side", ["A", "B"], "call_side"),
        ("partition", ["train", "later"], "partition"),
        ("partition", ["0", "2"], "partition"),
        ("set", ["tr", "te"], "set"),
        ("split_v2", ["train", "test"], "split_v2"),
        ("group", ["train", "test"], "group"),
        ("is_test", ["True", "False"], "is_test"),
        ("partition,subset", ["train,test"], "partition"),
    ],
)
def test_column_that_is_not_understood_raises_with_its_name(read_rows, header, rows, column):
    with pytest.raises(InputError, match=rf"list\.csv, line \d+: .*columns? `?{column}\b"):
        read_rows(header, *rows)


@pytest.mark.parametrize(
    "header", ["participant,partition", "Subject ID,Set", "talker,subset", "subject,dataset", "spkr,data_split"]
)
def test_speaker_and_split_aliases(read_rows, header):
    utterances = read_rows(f"start,{header}", "0,p1,train", "1,p2,Validation", "2,p3,test", "3,p4,unassigned")
    assert [row[2:4] for row in utterances] == [("p1", "train"), ("p2", "dev"), ("p3", "test"), ("p4", None)]


def test_alias_columns_remain_selectable(tmp_path):
    (tmp_path / "list.csv").write_text("path,gender,participant,subset\na.wav,f,1,dev-clean\nb.wav,f,2,dev-other\n")
    corpus = select(read_corpus(tmp_path / "list.csv"), where={"subset": "dev-other", "participant": "2"})
    assert [row[2:4] for row in corpus.utterances] == [("2", "dev")]


def test_subject_with_both_genders_is_a_topic(tmp_path):
    (tmp_path / "list.csv").write_text("path,gender,subject\na.wav,f,physics\nb.wav,m,physics\n")
    assert [row.speaker for row in read_corpus(tmp_path / "list.csv").utterances] == [None, None]


def test_librispeech_chapter_ids_become_readers(tmp_path):
    (tmp_path / "list.csv").write_text("wav,gender,spk_id\n19-198-0001.flac,f,19-198\n19-227/a.wav,f,19-227\n")
    assert [row.speaker for row in read_corpus(tmp_path / "list.csv").utterances] == ["19", "19-227"]
