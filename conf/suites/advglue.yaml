root: null # AdvGLUE's dev.json, or its folder; null: $DATA_ROOT/advglue
part: sst2 # or qqp, mnli, mnli-mm, qnli, rte
labels: null # GLUE's label for each of the model's outputs, as [negative,positive]; null: matched by name
samples: null # a limit on the samples, which are the same for every model
seed: 0
