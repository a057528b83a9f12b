"""A miniature copy of each corpus layout. The audio files are empty, because no reader decodes audio."""

import json
import os

COMMON_VOICE_HEADER = "client_id\tpath\tsentence\tup_votes\tage\tgender\n"
LIBRISPEECH_SPEAKERS = (
    "; a comment\n;ID  |SEX| SUBSET |MINUTES| NAME\n"
    "19   | F | train-clean-100  | 25.19 | Kara\n60   | M | dev-clean  | 20.18 | |AB|Sam\n"
)

# layout name -> (file contents by path, expected (file name, gender, speaker, split) of each utterance)
LAYOUTS = {
    "TI-46": (
        dict.fromkeys(["ti46/ti20/train/f1/00f1set0.wav", "ti46/TI_ALPHA/TEST/M8/0FM8S8T1.SPH"], ""),
        [("0FM8S8T1.SPH", "male", "m8", "test"), ("00f1set0.wav", "female", "f1", "train")],
    ),
    "TIMIT": (
        {f"data/TRAIN/DR1/FCJF0/SA1.{suffix}": "" for suffix in ["WAV", "WAV.wav", "PHN", "TXT"]}
        | {"data/test/dr2/mabw0/sx13.wav": ""},
        [("SA1.WAV", "female", "fcjf0", "train"), ("sx13.wav", "male", "mabw0", "test")],
    ),
    "LibriSpeech": (
        {"LibriSpeech/SPEAKERS.TXT": LIBRISPEECH_SPEAKERS}
        | {"LibriSpeech/dev-clean/60/1/60-1-0000.flac": "", "LibriSpeech/dev-clean/60/1/60-1.trans.txt": "A"}
        | {"LibriSpeech/train-clean-100/19/198/19-198-0001.flac": ""},
        [("60-1-0000.flac", "male", "60", "dev"), ("19-198-0001.flac", "female", "19", "train")],
    ),
    "VCTK": (
        {"speaker-info.txt": "ID AGE GENDER ACCENTS REGION\n225  23  F  English  South\ns5 22 M Irish\n"}
        | {f"wav48/{n}.flac": "" for n in ["p225/p225_001_mic1", "p225/p225_001_mic2", "s5/s5_002_mic2"]},
        [("p225_001_mic1.flac", "female", "p225", None), ("s5_002_mic2.flac", "male", "s5", None)],
    ),
    "VoxCeleb": (
        {
            "vox1_meta.csv": "VoxCeleb1 ID\tVGGFace1 ID\tGender\tSet\nid10001\tA,B\tm\tdev\n",
            "vox2_meta.csv": "\ufeffVoxCeleb2 ID ,VGGFace2 ID ,Gender ,Set \r\nid00017 ,n17 ,f ,test \r\n",
            "aac/id00017/Ab-cD/00001.m4a": "",
            "wav/id10001/xYz/00002.wav": "",
        },
        [("00001.m4a", "female", "id00017", "test"), ("00002.wav", "male", "id10001", "train")],
    ),
    "AudioMNIST": (
        {"data/audioMNIST_meta.txt": json.dumps({"01": {"gender": "male", "age": 30}, "12": {"gender": "female"}})}
        | {"data/01/0_01_0.wav": "", "data/12/9_12_49.wav": ""},
        [("0_01_0.wav", "male", "01", None), ("9_12_49.wav", "female", "12", None)],
    ),
    "Common Voice": (
        {
            "cv/en/train.tsv": COMMON_VOICE_HEADER
            + 'ann\t1.mp3\t"Well\t2\tteens\tfemale_feminine\nbo\t2.mp3\tSo"\t2\t\t\n',
            "cv/en/test.tsv": "gender\tpath\tclient_id\tup_votes\nmale\t3\tcy\t2\n",
            "cv/en/validated.tsv": COMMON_VOICE_HEADER + "cy\t3.mp3\tA\t2\t\tmale\ndi\t4.mp3\tB\t2\t\tmale_masculine\n",
            "cv/en/invalidated.tsv": COMMON_VOICE_HEADER + "ed\t5.mp3\tC\t0\t\tmale\n",
        },
        [("1.mp3", "female", "ann", "train"), ("3.mp3", "male", "cy", "test"), ("4.mp3", "male", "di", None)],
    ),
    "Kaldi": (
        {
            "data/train/wav.scp": "r1 /a/my talk.wav\nr2 /bin/sph2pipe -f wav -p -t 1:9 -c 2 /a/call.sph |\n",
            "data/train/segments": "u1 r1 0.5 -1\nu2 r2 1.5 4\n",
            "data/train/utt2spk": "u1 ann\nu2 bo\n",
            "data/train/spk2gender": "ann f\nbo m\n",
            "data/test/wav.scp": "u3 flac -c -d -s '/a/b c.flac' |\n",
            "data/test/utt2spk": "u3 cy\n",
            "data/test/spk2gender": "cy m\n",
        },
        [
            ("b c.flac", "male", "cy", "test"),
            ("my talk.wav#t=0.5", "female", "ann", "train"),
            ("call.sph#t=2.5,5&channel=1", "male", "bo", "train"),
        ],
    ),
    "directories named by gender": (
        dict.fromkeys(["Female/01/day/a.wav", "Female/Val/b.wav", "males/01/c.wav", "males/d.wav", "e.wav"], ""),
        [
            ("a.wav", "female", "female/01", None),
            ("b.wav", "female", "Val", None),
            ("c.wav", "male", "male/01", None),
            ("d.wav", "male", None, None),
        ],
    ),
    "manifest": (
        {
            "labels.csv": "path,gender,start\nclips/a.wav,f,\nb.wav,m,2\n",
            "notes.txt": "path",
            "clips/a.wav": "",
        },
        [("a.wav", "female", None, None), ("b.wav#t=2", "male", None, None)],
    ),
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode(errors="surrogateescape"))
    return root


def summarize_utterances(utterances):
    return [(os.path.basename(row.name), row.gender, row.speaker, row.split) for row in utterances]
