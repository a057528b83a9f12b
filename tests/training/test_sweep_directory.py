import shutil
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from gender_torch import train as train_module
from gender_torch.evaluation.sweeps import SweepRun, find_best_run, select_metrics
from gender_torch.reports.sweep import format_results_csv, plot_heat_map
from tests.support.commands import parse_csv, read_metrics, read_tree, run_train_command

RUN_NAME = "model.mixtures=2,features.hop_ms=20"


@pytest.fixture(scope="module")
def overrides(run):
    return [f"data.path={run / 'demo'}", "data.speakers=5", "data.per_speaker=1", "model=f0", "detector=none"]


@pytest.fixture(scope="module")
def sweep(overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    swept = ["model.mixtures=0,2", "features.hop_ms=range(10,30,10)"]
    assert run_train_command("--multirun", *overrides, *swept, f"hydra.sweep.dir={directory}") == 1
    return directory


def read_session(directory):
    events = EventAccumulator(str(directory)).Reload()
    return events, parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])


def list_event_directories(directory):
    return sorted(path.parent.relative_to(directory).as_posix() for path in directory.rglob("events.out.*"))


def test_table_has_every_run_with_its_error_or_failure(sweep):
    rows = parse_csv((sweep / "results.csv").read_text())
    assert list(rows[0]) == ["run", "model.mixtures", "features.hop_ms", "error", "balanced_error", "failure"]
    assert [",".join(list(row.values())[:3]) for row in rows] == ["0,0,10", "1,0,20", "2,2,10", "3,2,20"]
    assert all("model.mixtures=0" in row["failure"] and row["error"] == "" for row in rows[:2])
    assert all(float(row["error"]) == read_metrics(sweep / row["run"])["error"] for row in rows[2:])
    page = (sweep / "results.html").read_text()
    assert page.count("<img") == 1 and page.count("model.mixtures=0: ") == 2


def test_runs_have_hparams_and_are_named_by_their_settings(sweep, run):
    assert list_event_directories(sweep / "3") == [RUN_NAME]
    events, session = read_session(sweep / "3" / RUN_NAME)
    assert session.group_name.startswith(RUN_NAME)
    assert [session.hparams[key].number_value for key in ("model.mixtures", "model.passes")] == [2, 20]
    assert events.Scalars("Result/error")[0].value == pytest.approx(read_metrics(sweep / "3")["error"])
    assert read_session(run)[1].group_name.startswith("detector=none")


def test_resumed_run_keeps_its_name_and_replaced_run_leaves_no_events(sweep, overrides, train, tmp_path):
    directory = shutil.copytree(sweep, tmp_path / "sweep")
    assert run_train_command(f"resume={directory / '3'}") == 0
    assert list_event_directories(directory / "3") == [RUN_NAME, RUN_NAME]
    train(directory / "3", *overrides, "overwrite=true")
    assert list_event_directories(directory / "3") == ["."] and not (directory / "3" / RUN_NAME).exists()
    assert run_train_command("-m", *overrides, "seed=1,-1", "overwrite=true", f"hydra.sweep.dir={directory}") == 1
    assert len(parse_csv((directory / "results.csv").read_text())) == 2 and not (directory / "results.png").exists()


def test_unrelated_table_is_refused_before_the_first_run(overrides, tmp_path):
    (tmp_path / "results.csv").write_text("unrelated")
    with pytest.raises(SystemExit, match="1"):
        run_train_command("--multirun", *overrides, "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    arguments = [f"data.path={tmp_path / 'results.csv'}", "overwrite=true", f"hydra.sweep.dir={tmp_path}"]
    assert run_train_command("--multirun", "seed=0,1", *arguments) == 1
    assert read_tree(tmp_path, include_hidden=True) == {"results.csv": b"unrelated"}


def test_interrupted_sweep_lists_its_finished_runs(overrides, tmp_path):
    effects = [mock.DEFAULT, KeyboardInterrupt]
    with mock.patch.object(train_module, "_run_rank", wraps=train_module._run_rank, side_effect=effects):
        assert run_train_command("--multirun", *overrides, "seed=0,1,2", f"hydra.sweep.dir={tmp_path}") == 130
    assert [row["failure"] for row in parse_csv((tmp_path / "results.csv").read_text())] == ["", "interrupted"]


def test_bases_are_ranked_by_their_mean_held_out_likelihood():
    values = {label: {"ica": {"held_out_log_likelihood": value}} for label, value in (("female", 1), ("male", 2))}
    assert select_metrics(values) == {"held_out_log_likelihood": 1.5}
    runs = [SweepRun(str(value), {}, {"held_out_log_likelihood": value, "error": value}, "") for value in (1, 2)]
    assert [find_best_run(runs, name).name for name in ("held_out_log_likelihood", "error")] == ["2", "1"]


def test_heat_map_averages_over_seeds_and_masks_failures():
    cells = [("a", 1, 0, 0.1), ("a", 1, 1, 0.3), ("a", 2, 0, 0.5), ("$^", 2, 0, 0.25)]
    runs = [SweepRun("0", {"x": x, "seed": seed, "y": y}, {"error": error}, "") for x, y, seed, error in cells]
    figure = plot_heat_map([*runs, SweepRun("4", {"x": "$^", "seed": 0, "y": 1}, {}, "failed")])
    assert figure.axes[0].images[0].get_array().tolist() == [[20, 50], [None, 25]]
    assert plot_heat_map([SweepRun("0", {"x": 1}, {"error": 0}, "")]) is None


def test_text_in_the_table_is_not_a_formula():
    text = format_results_csv([SweepRun("0", {"x": "=1+1"}, {"gain_db": -0.5}, "")])
    assert parse_csv(text) == [{"run": "0", "x": "'=1+1", "gain_db": "-0.5", "failure": ""}]
