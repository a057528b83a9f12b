import csv

from recipes.packaged_model import read_run_splits


def test_recipe_uses_the_splits_of_a_run_with_other_settings(train, run, tmp_path):
    with (run / "demo/manifest.csv").open() as file:
        rows = [f"{run / 'demo' / row['path']},{row['gender']},{row['speaker']}\n" for row in csv.DictReader(file)]
    (tmp_path / "corpus.csv").write_text("path,gender,speaker\n" + "".join(rows))
    overrides = f"data.path={tmp_path / 'corpus.csv'}", "seed=5", "data.test_fraction=0.4", "detector=none"
    _, splits = read_run_splits(train(tmp_path / "run", "model=gmm", "model.passes=1", *overrides))
    with (tmp_path / "run/predictions.csv").open() as file:
        assert [row["path"] for row in csv.DictReader(file)] == [utterance.name for utterance in splits.test]
    assert splits.test
