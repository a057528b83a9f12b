defaults:
  - run_defaults
  - _self_
  - data: local
  - trainer: single
  - model: chmm
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null  # .hydra/ is written by RunDirectory, after its checks
  callbacks:
    output_guard:
      _target_: gender_torch.cli.hydra_overrides.OutputGuard
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  help:
    app_name: gender-torch train
    header: "Train a recognizer, or learn ICA bases: gender-torch train [GROUP=CHOICE]... [SETTING=VALUE]..."
    footer: hydra.run.dir=DIRECTORY sets the run directory. --multirun sweeps over lists such as model.states=1,3,5.
