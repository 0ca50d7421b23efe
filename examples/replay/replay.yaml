# Only the plain lowering and the recorded replies. Remove tuning_trials to tune their knobs for your GPUs.
search: {fusion: false, shipped_seeds: false, tuning_trials: 0}
judge: {finalists: 1}
