# A run makes its own folder, so Hydra writes nothing but a sweep's list of jobs.
run:
  dir: .
sweep:
  dir: ${runs_root}/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
  subdir: .
output_subdir: null
help:
  template: |
    Set any key below as key=value, and a list as key=[a,b]. With -m, key=a,b runs a job for each value.

    $APP_CONFIG_GROUPS
    $CONFIG
