# What to tell someone who sets a key of RecBole's that their model does not use.

# Models spell the same idea in two ways. Either spelling reaches the one that the model has.
synonyms:
  n_layers: num_layers
  num_layers: n_layers
  dropout_prob: hidden_dropout_prob
  hidden_dropout_prob: dropout_prob

# These are refused. RecBole 1.x ignores them, so going on would train on other data than the user meant.
obsolete:
  min_user_inter_num: 'user_inter_num_interval: "[5,inf)"'
  max_user_inter_num: 'user_inter_num_interval: "[0,100]"'
  min_item_inter_num: 'item_inter_num_interval: "[5,inf)"'
  max_item_inter_num: 'item_inter_num_interval: "[0,100]"'
  lowest_val: 'val_interval: {rating: "[3,inf)"}'
  highest_val: 'val_interval: {rating: "(-inf,3]"}'
  equal_val: 'val_interval: {rating: "[5,5]"}'
  not_equal_val: 'val_interval: {rating: "(-inf,3);(3,inf)"}'
  eval_setting: 'eval_args: {split: {LS: valid_and_test}, mode: full}'

# These get a warning, with the reason why they have no effect.
unused:
  epochs: federated runs count rounds
  gpu_id: choose a GPU with CUDA_VISIBLE_DEVICES
  repeatable: mask_seen decides whether seen items are ranked
  valid_metric_bigger: the direction follows from valid_metric
  threshold: ranking uses no labels; val_interval drops rows by value
  train_neg_sample_args: &negatives loss_type CE needs no negatives, and BPR draws one uniformly
  neg_sampling: *negatives
  training_neg_sample_num: *negatives
  nproc: &processes start several processes with torchrun
  world_size: *processes
  local_rank: *processes
  ip: *processes
  port: *processes
  offset: *processes
  single_spec: *processes
  valid_neg_sample_args: &mode eval_args.mode chooses the negatives
  test_neg_sample_args: *mode
  eta: &loaders only RecBole's own loaders read it
  model_type: *loaders
  model_input_type: *loaders
  eval_type: *loaders
