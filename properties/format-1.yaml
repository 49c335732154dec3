# What format 1 did in place of today's settings and defaults. Only runs/migrate.py reads this file.
#
# Each layer applies where the settings have the values in `when`, in which "*" stands for any value. A run gets the
# keys that it lacks. A study or a search gets all as its defaults, so that its new runs behave like its old ones.
# When you add a setting or change a default, put the old behaviour under `both_releases`.

removed: [preset_version]

both_releases:
  - when: {}
    settings: {kernels: auto, tracker: tensorboard, log_wandb: false, wandb_project: recbole}
  - when: {tie_order: "*"}
    settings: {BASKET_FIELD: ~}
  - when: {mask_seen: "*"}
    settings:
      benchmark: true
      refresh: ~
      equal_scores: against_target
      valid_cases: ~
      test_cases: ~
      trend_half_life: auto
      own_half_life: auto
      tifu_neighbours: 300
      tifu_basket_decay: 0.9
      tifu_group_decay: 0.7
      tifu_groups: 7
      tifu_alpha: 0.7
      tifu_users: 50000
      blend_ridge_items: ~
  - when: {train_mode: "*"}
    settings: {checkpoint_steps: 1000, train_days: ~, warm_start_history: false}
  - when: {softmax_samples: "*"}
    settings: {repeat_term: false, trend_term: false, side_features: ~}
  - when: {head_size: "*", partition: "*"}
    settings:
      mean_of: [personalization, generalization, global]
      baseline: false
      network: transformer
      derived_channels: false
      label_smoothing: 0.0
      server_adam: false
      local_learning_rate: 0.05
      lr_decay_round: ~
      rounds: 60
      eval_step: 5
      n_layers: 2
      local_epochs: 2
      train_batch_size: 64
      learning_rate: 0.003
  - when: {partition: "*", dataset: digits}
    settings: {rounds: 30}
  - when: {dataset: kuairand-1k}
    settings: {DOMAIN_FIELD: domain}
  - when: {bank_merge: "*"}
    settings: {score_matching: sinkhorn}
  - when: {preset: quick}
    settings:
      learner: adamw
      learning_rate: 0.008
      lr_schedule: cosine
      lr_warmup_epochs: 1
      weight_decay: 0.5
      weight_decay_epochs: 3.5
      weight_average: 0.99
      softmax_samples: 2048
      uniform_negatives: ~
      random_windows: true
      seen_offset: true
      blend: PCTM
      n_experts: 2
      mask_seen: true
      epochs: 20
      eval_step: 4
      stopping_step: 3
  - when: {preset: tuned}
    settings:
      learner: adamw
      learning_rate: 0.006
      lr_schedule: cosine
      lr_warmup_epochs: 1
      weight_decay: 0.4
      weight_decay_epochs: 5.0
      weight_average: 0.99
      softmax_samples: 2048
      uniform_negatives: ~
      random_windows: true
      seen_offset: true
      blend: PCTM
      n_layers: 2
      n_experts: 2
      dropout_prob: 0.55
      attn_dropout_prob: 0.4
      mask_seen: true
      epochs: 48
      eval_step: 8
      stopping_step: 3
  - when: {preset: best}
    settings:
      learner: adamw
      learning_rate: 0.005
      lr_schedule: cosine
      lr_warmup_epochs: 1
      weight_decay: 0.6
      weight_decay_epochs: 3.5
      weight_average: 0.99
      softmax_samples: 2048
      uniform_negatives: ~
      random_windows: true
      seen_offset: true
      blend: PCTM
      n_experts: 2
      mask_seen: true
      epochs: 10
      eval_step: 2
      stopping_step: 3
      use_text: true
      text_encoder: sentence-transformers/all-MiniLM-L6-v2
      text_fields: [title, categories, brand]
      hidden_size: 128
  - when: {model: Pop, preset: quick}
    settings:
      learner: adamw
      learning_rate: 0.008
      lr_schedule: cosine
      lr_warmup_epochs: 1
      weight_decay: 0.5
      weight_decay_epochs: 3.5
      weight_average: 0.99
      softmax_samples: 2048
      uniform_negatives: ~
      random_windows: true
      n_experts: 2
      mask_seen: true
      epochs: 20
      eval_step: 4
      stopping_step: 3

# Commit abd7f70.
first_release:
  - when: {}
    settings: {ignore_unknown_keys: false}
  - when: {mask_seen: "*"}
    settings:
      EVENT_FIELD: event
      target_events: ~
      unrelated_domain: false
      fit_validation: false
      drop_cold_items: false
      drop_cold_users: false
      cases_per_user: all
      random_windows: false
      lr_schedule: constant
      lr_schedule_epochs: ~
      lr_warmup_epochs: 0.0
      adam_beta2: 0.999
      weight_decay_epochs: ~
      warm_start_from: ~
      warm_start_replay: 0.2
      blend: ~
      blend_weight: auto
      recent_days: 7.0
      knn_neighbours: 200
      knn_shrink: 10.0
      knn_decay: 0.7
      ease_penalty: 200.0
      ease_decay: 0.7
      ease_items: 16384
      pctm_window: 10
      pctm_distance: sqrt
      pctm_prior: ~
      pctm_decay: 0.6
      pctm_head: ~
      pctm_popularity: 0.0
  - when: {softmax_samples: "*"}
    settings: {uniform_negatives: ~, cosine_temperature: ~, seen_offset: false, use_events: false}
  - when: {d_state: "*"}
    settings: {scan_kernel: auto}
  - when: {model: LinRec}
    settings: {scan_kernel: auto}
  - when: {penalty_weight: "*"}
    settings: {preference_count: 2, preference_index: ~}
  - when: {client_fraction: "*"}
    settings: {rounds_per_checkpoint: 1, laplace_noise: 0.0, clip_update: ~, noise_multiplier: 0.0, privacy_delta: 1e-5}
  - when: {past_labels: "*"}
    settings: {gate_centring: false, local_epochs: 1, local_learning_rate: 0.1, proximal_weight: 0.0}
  - when: {model: FedAli}
    settings: {alp_rescale: false}

# The first release's presets. The second gave them to Pop, and to any model with `preset_version: 1`.
first_presets:
  tuned:
    learner: adamw
    learning_rate: 0.003
    weight_decay: 0.2
    weight_average: 0.99
    softmax_samples: 2048
    n_experts: 2
    mask_seen: true
    epochs: 48
    eval_step: 4
    stopping_step: 3
  best:
    learner: adamw
    learning_rate: 0.003
    weight_decay: 0.2
    weight_average: 0.99
    softmax_samples: 2048
    n_experts: 2
    mask_seen: true
    epochs: 12
    eval_step: 2
    stopping_step: 3
    use_text: true
    text_encoder: sentence-transformers/all-MiniLM-L6-v2
    hidden_size: 128
