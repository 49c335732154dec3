# The weakest layer of settings. Above it: the model's file, the data set's file, --config, --set.

seed: 2020                      # Initial weights, dropout and batch order.
device: auto                    # auto, cpu, cuda or mps. auto never chooses mps.
use_gpu: true                   # false makes `auto` choose the CPU.
reproducibility: true           # Ask PyTorch for deterministic algorithms on the CPU.
kernels: auto                   # reference: plain PyTorch and NumPy in place of every compiled kernel. It is slow.
show_progress: true             # Show bars of progress on a terminal.
tensorboard: true               # Log to the folder log_tensorboard in the run.
tracker: tensorboard            # mlflow or wandb logs there too.
log_wandb: false                # RecBole's way to say `tracker: wandb`.
wandb_project: recbole          # MLflow reads MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME. W&B honours --offline.
checkpoint_dir: runs            # Where a run goes when --output is not given.
ignore_unknown_keys: false      # Warn of a key that is not a setting, in place of refusing it.

# true: RecBole's protocol and the papers' plain models. false: the defaults in served.yaml, for a log whose lists will
# be used. The default is false for a log that came through `recx convert table` or as a DataFrame.
benchmark: true

# Reading data
data_path: ~                    # ~ means RECX_DATA_PATH, else ./dataset_atomic.
offline: false                  # Never download. RECX_OFFLINE=1 does the same.
encoding: utf-8                 # Of the atomic files.
field_separator: ~              # ~ takes it from the header line.
seq_separator: " "              # Between the values of a list.
USER_ID_FIELD: user_id
ITEM_ID_FIELD: item_id
TIME_FIELD: timestamp           # Without this column, order comes from `position`.
TITLE_FIELD: title              # The column of the .item file that recommendations show.
DOMAIN_FIELD: domain            # In the .inter or the .item file. ~ ignores domains.
BASKET_FIELD: basket            # The column that groups an order's lines. Without it, a basket is the events at one time.
EVENT_FIELD: event              # The column of event types, for use_events and target_events.
LIST_SUFFIX: _list              # RecBole's pre-split files have each history in the column item_id_list.
benchmark_filename: ~           # Your own split: [train, valid, test] reads NAME.train.inter and so on.

# Events of one user at the same time
tie_order: file                 # basket: in no order. file: in its order. shuffle. recbole: first round times to float32.
tie_seed: 2020                  # For shuffle. Apart from `seed`, so all runs share the order.
normalize_all: false            # For recbole: scale times to [0, 1] before rounding, as RecBole then does.

# Filters, in the order they apply
rm_dup_inter: ~                 # first or last: keep one event per user and item.
val_interval: ~                 # For example {rating: "[3,inf)"} or {brand: [x, y]}.
load_col: {inter: "*"}          # Naming `item` or `user` here turns on the next filter for that file.
filter_inter_by_user_or_item: true  # Drop events whose item or user is not in such a file.
user_inter_num_interval: ~      # "[5,inf)" here and below gives the 5-core.
item_inter_num_interval: ~

# Item text, for models with use_text. Do not use reviews: they can reveal held-out events.
text_fields: [title, categories, brand, description]  # Columns of the .item file; absent ones are skipped.
text_encoder: BAAI/bge-large-en-v1.5  # A sentence-transformers model: a hub name or a local folder. The default is
                                # the M2Rec paper's, and has not been run. all-MiniLM-L6-v2 is much quicker on a CPU.
text_vectors: ~                 # Your own vectors in place of an encoder: an .npz with `ids` and `vectors`,
                                # or an atomic file with one float_seq column.
text_components: 256            # Whiten, and keep this many principal axes. ~ leaves the vectors as they are.

# Controls: deliberate changes that test what a model really uses
shuffle_text: false             # Give each item another item's text.
randomise_times: false          # Redraw each user's times within their span, in the same order.
time_scale: ~                   # Multiply all times.
unrelated_domain: false         # Mix another user's history into each, as a second domain with items of its own.
permute_domains: false          # Shuffle the domain labels that the model sees. Scoring uses the true ones.
corrupt_domains: 0.0            # Give this share of those labels another domain.
holdout_items: 0.0              # Remove the training events of this share of the items.
control_seed: 2020              # For the controls that change the data, and for samples of cases.

# Training
single_domain: ~                # Train on this domain's events alone, and score its cases of the merged split.
target_events: ~                # Such as [purchase]: predict only these types of event. The others are history.
MAX_ITEM_LIST_LENGTH: 50        # The most history that a network reads: in baskets, or in events where there are none.
epochs: 300                     # At most. Training stops earlier by stopping_step.
train_batch_size: 2048          # Targets per step. Under torchrun, each rank takes this many.
checkpoint_steps: 1000          # A long epoch is also saved after every this many steps.
train_mode: auto                # one_pass (causal models only), prefix, or auto for the faster valid one.
train_days: ~                   # Train only on the targets of this many last days. Earlier events are still history.
shuffle: true                   # Shuffle the training windows in each epoch.
random_windows: false           # In one pass, cut long histories at a random place in each epoch.
learner: adam                   # adam, adamw, sgd, adagrad or rmsprop.
learning_rate: 0.001
lr_schedule: constant           # Or cosine: the rate falls to 1% of learning_rate along half a cosine.
lr_schedule_epochs: ~           # That takes `epochs`, or this many if they are more.
lr_warmup_epochs: 0.0           # The rate first rises linearly from 0, for this many epochs.
adam_beta2: 0.999
weight_decay: 0.0
weight_decay_epochs: ~          # With adamw: lower weight_decay if it would shrink weights by 1/e in fewer epochs than this.
weight_average: 0.0             # Validate and keep an exponential moving average of the weights, with a decay such as 0.99.
clip_grad_norm: {max_norm: ~, norm_type: 2}
eval_step: 1                    # Validate every this many epochs. 0: never, and keep the last weights.
stopping_step: 10               # Stop after this many validations without a gain. 0: never.
precision: float32              # Or bf16: autocast in training, with the scan and the loss's sums in float32.
warm_start_from: ~              # A run whose weights training starts from. This is `train --from`.
warm_start_history: true        # The run also keeps that run's events from before its own data set begins.
warm_start_replay: 0.2          # An epoch has the events that are new to the weights, and this share of the others.
refit: false                    # Afterwards train again on all events, for serving.
fit_validation: false           # Afterwards train again with the validation events, and test that model.

# Counting models, alone or in a blend
blend: ~                        # learned: see docs/defaults.md. Or a counting model, whose scores are then added.
blend_weight: auto              # Of that counting model. auto tries ten, with 0, on up to 50,000 validation cases.
blend_ridge_items: ~            # The learned blend also reads a ridge regression of the next item on the history, over
                                # this many of the most frequent items. 20000 take 3.2 GB, and a few minutes.
refresh: ~                      # Such as 1d or 10m: how often the trend and the recent transitions take in new events.
trend_half_life: auto           # Of Trending, such as 15m or 7d. auto chooses it on the validation cases.
own_half_life: auto             # Of PersonalPop's counts, in baskets. ~ means none.
tifu_neighbours: 300            # TIFUKNN's k. These five are the paper's values for Ta-Feng.
tifu_basket_decay: 0.9          # Its r_b.
tifu_group_decay: 0.7           # Its r_g.
tifu_groups: 7                  # Its m.
tifu_alpha: 0.7                 # The weight of the user's own vector.
tifu_users: 50000               # Neighbours are found among a sample of this many users.
recent_days: 7.0                # RecentPop counts this many days, at the end of the training events.
knn_neighbours: 200             # ItemKNN keeps this many similar items for each item.
knn_shrink: 10.0                # Added to the cosine's denominator, so that rare items count for less.
knn_decay: 0.7                  # Each earlier item of the history weighs this much less. 1 is the usual ItemKNN.
ease_penalty: 200.0             # EASE's L2 penalty.
ease_decay: 0.7                 # As knn_decay. 1 is the published EASE.
ease_items: 16384               # EASE models this many of the most frequent items, in 8 bytes for each pair.
pctm_window: 10                 # PCTM counts transitions between events that are up to this far apart.
pctm_distance: sqrt             # The weight at distance d. sqrt: 1/√d. inverse: 1/d. geometric: 0.7^(d-1).
pctm_prior: ~                   # The paper's τ. ~ means the number of items.
pctm_decay: 0.6                 # The paper's ρ: each earlier item of the history weighs this much less.
pctm_head: ~                    # If given, this many latest items share 0.8 of the weight, and the others 0.2.
pctm_popularity: 0.0            # The paper's λ: the weight of an item's log popularity.

# Evaluation
eval_args:
  split: {LS: valid_and_test}   # Leave one out. Or RS: shares per user; TS: shares, dates or [7d, 7d] for all users;
                                # US: a column of the users that says train, valid or test.
  group_by: user                # none makes RS the same as TS.
  order: TO                     # Time order: the only one that suits a sequential model.
  mode: {valid: full, test: full}  # full, uniN or popN. One word sets both.
mask_seen: false                # true takes a user's earlier items out of lists. auto: unless 5% of events are repeats.
equal_scores: as_listed         # A target that ties ranks where a list has it. Or against_target: after all its equals.
valid_cases: auto               # Validate on a fixed sample of at most this many cases. auto: all, but 20,000 in a huge log.
test_cases: auto                # The same for the test, where auto takes 100,000.
drop_cold_items: false          # Do not score a validation or test case whose target has no training event.
drop_cold_users: false          # Nor one whose user has none.
cases_per_user: all             # Score all of a user's validation and test events, or only the first or the last.
candidates: domain              # On cross-domain data: the items of the target's domain, or all.
sampler: distinct               # Negatives for uniN and popN: distinct and unseen, or by `recbole` rules.
eval_seed: 2020                 # Draws the negatives. Apart from `seed`, so all runs share them.
metrics: [Recall, MRR, NDCG, Hit, Precision]  # Also MAP, GAUC, ItemCoverage, AveragePopularity, ShannonEntropy,
                                # GiniIndex and TailPercentage.
topk: [10]                      # The lengths of the lists that are scored.
valid_metric: NDCG@10           # It chooses the epoch, and is computed even if metrics or topk leave it out.
tail_ratio: 0.1                 # For TailPercentage.
metric_decimal_place: 6
eval_batch_size: 4096           # The most cases encoded at once. Changes only speed and memory.
