# The defaults under `benchmark: false`. They lie above a model's own, and below a preset and the user's settings.
# A new run replaces each `auto` by a value that suits its data, and says why.

protocol:                       # For every model.
  tie_order: basket             # But `file` for a log that was converted with --order-by and without --basket.
  eval_args: {split: auto}
  refresh: auto
  mask_seen: auto
  candidates: all
  valid_cases: 20000
  fit_validation: auto
  refit: true

trained:                        # For every model that learns.
  blend: learned

networks:                       # For every PackedRecommender, except where a user's class has a default of its own.
  epochs: auto
  train_days: auto
  train_batch_size: auto
  learner: adamw
  learning_rate: 0.005
  lr_schedule: cosine
  lr_warmup_epochs: 0.2
  weight_decay: 0.5
  weight_decay_epochs: 3.5
  random_windows: true
  softmax_samples: 2048
  uniform_negatives: ~
  stopping_step: 4
  seen_offset: auto
  repeat_term: auto
  trend_term: auto
  side_features: auto
