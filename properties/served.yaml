# The defaults under `benchmark: false`. They lie above a model's own, and below a preset and the user's settings.
# A model that learns also gets preset/auto.next_item.yaml. A new run replaces each `auto` by a value that suits its
# data, and says why.
tie_order: basket               # But `file` for a log that was converted with --order-by and without --basket.
eval_args: {split: auto}
refresh: auto
mask_seen: auto
candidates: all
valid_cases: 20000
fit_validation: auto
refit: true
